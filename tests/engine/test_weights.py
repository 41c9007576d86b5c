"""No stored weight that could change an answer is passed over."""

import json

import pytest
import torch
import transformers
from batchyard.engine.model_info import ModelError
from support.engines import greedy, random_ids, reference_generation, start_engine
from support.models import tiny_model
from support.recipes import change_weights, edited

UP = "model.layers.0.mlp.up_proj"


def with_weight(tmp_path, source, name, **files):
    return change_weights(edited(tmp_path, source, **files), lambda _: {name: torch.ones(96)})


def in_fp8(weights):
    scale = weights[f"{UP}.weight"].abs().max() / 448
    return {
        f"{UP}.weight": (weights[f"{UP}.weight"] / scale).to(torch.float8_e4m3fn),
        f"{UP}.weight_scale": scale,
    }


def assert_generates(folder, **options):
    (result,) = start_engine(folder, **options).run([greedy(random_ids(9))])
    assert result.choices[0].token_ids == reference_generation(tiny_model(), random_ids(9))[0]


def test_quantised_weights_are_never_loaded_without_their_scales(tmp_path):
    with pytest.raises(ModelError, match=f"{UP}.weight_scale"):
        start_engine(change_weights(edited(tmp_path, tiny_model()), in_fp8))


@pytest.mark.parametrize(
    ("family", "kind", "name"),
    [
        ("llama", "generation", f"{UP}.bias"),
        ("llama", "generation", f"{UP}.lora_A.weight"),
        ("llama", "generation", "model.layers.2.mlp.up_proj.weight"),
        ("llama", "generation", "lm_head.bias"),
        ("llama", "reward", "score.bias"),
        ("llama", "reward", "v_head.summary.weight"),
        ("bert", "embedding", "linear.weight"),
    ],
)
def test_a_weight_left_unused_is_refused_by_name(tmp_path, family, kind, name):
    with pytest.raises(ModelError, match=f"{name}.*--ignore-weights"):
        start_engine(with_weight(tmp_path, tiny_model(family, kind), name))


def test_the_operator_can_declare_a_weight_idle(tmp_path):
    assert_generates(with_weight(tmp_path, tiny_model(), "draft.0.weight"), ignore_weights=("draft.*",))


@pytest.mark.parametrize(
    "name",
    [
        "mtp.fc.weight",
        "model.layers.2.eh_proj.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "v_head.summary.weight",
    ],
)
def test_weights_that_no_answer_reads_are_no_fault(tmp_path, name):
    assert_generates(with_weight(tmp_path, tiny_model(), name, config={"num_nextn_predict_layers": 1}))


@pytest.mark.parametrize(
    ("family", "stored_for"),
    [("llama", "generation"), ("llama", "reward"), ("t5", "generation"), ("bert", "reward")],
)
def test_the_head_of_another_task_is_no_fault(family, stored_for):
    assert start_engine(tiny_model(family, stored_for), kind="embedding").info.output_size == 64


def test_a_pooler_that_a_classifier_does_not_read_is_no_fault(tmp_path):
    folder = with_weight(tmp_path, tiny_model("roberta", "reward"), "roberta.pooler.dense.weight")
    assert start_engine(folder).info.output_size == 1


def test_a_wrappers_language_head_is_no_fault_in_an_embedder(tmp_path):
    folder = with_weight(tmp_path, tiny_model("qwen3", "embedding"), "language_model.lm_head.weight")
    assert start_engine(folder).info.output_size == 64


def test_a_vision_tower_is_no_fault_but_a_scale_beside_it_is(tmp_path):
    text = transformers.AutoConfig.from_pretrained(tiny_model("gemma3_text"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    folder = edited(tmp_path, tiny_model("gemma3_text"))
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    assert start_engine(folder, kind="embedding").info.output_size == 64
    change_weights(folder, lambda _: {f"language_model.{UP}.weight_scale": torch.ones(1)})
    with pytest.raises(ModelError, match="weight_scale"):
        start_engine(folder)


def test_a_weight_of_another_shape_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match=r"down_proj.weight has the shape \[64, 96\], but config.json"):
        start_engine(edited(tmp_path, tiny_model(), config={"intermediate_size": 80}))


@pytest.mark.parametrize("beside_its_base", [True, False])
def test_an_adapter_is_not_passed_over(tmp_path, beside_its_base):
    folder = edited(tmp_path, tiny_model()) if beside_its_base else tmp_path
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(
        ModelError, match="both a model and an adapter" if beside_its_base else "names no base"
    ):
        start_engine(folder)

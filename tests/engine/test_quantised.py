"""A quantised checkpoint answers as plain transformers does on weights that a library multiplied out."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from batchyard.engine.kernels import twins
from batchyard.engine.kernels.quantised import Quantised
from batchyard.engine.loading import weights
from batchyard.engine.loading.loader import describe, load
from batchyard.engine.loading.weights import count_bytes
from batchyard.engine.model_info import EngineOptions, ModelError
from batchyard.engine.requests import Request
from batchyard.engine.verify import verify
from safetensors.torch import load_file, save_file
from support.engines import greedy, random_ids, reference_generation, reference_scores, start_engine
from support.models import tiny_model
from support.quantised import FORMATS, quantised_model
from support.recipes import change_weights, edited, merge

pytest.importorskip("compressed_tensors")

UP = "model.layers.0.mlp.up_proj"


def assert_generates(folder, plain, **options):
    engine, prompts = start_engine(folder, **options), [random_ids(9), random_ids(70)]
    assert engine.info.backend == options.get("backend", "packed")
    for ids, result in zip(prompts, engine.run([greedy(ids, 4, logprobs=0) for ids in prompts]), strict=True):
        tokens, logprobs = reference_generation(plain, ids, 4)
        assert result.choices[0].token_ids == tokens
        ours = [entry.logprob for entry in result.choices[0].logprobs]
        np.testing.assert_allclose(ours, logprobs[range(4), tokens], atol=1e-4)


def weights_of(folder, **options):
    model = load(EngineOptions(str(folder), device="cpu", **options)).model
    return dict(model.named_parameters()) | dict(model.named_buffers())


def plain_matrices(held):
    return [
        name for name, one in held.items() if re.search(r"_proj(\.weight)?$", name) and torch.is_tensor(one)
    ]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("form", [form for form in FORMATS if form != "MXFP4"])
def test_dense_layers_and_experts_stay_quantised_and_answer_as_their_library_says(form, family, device):
    sizes = {"moe_intermediate_size": 32} if (form, family) == ("compressed MXFP4", "qwen3_moe") else {}
    folder, plain = quantised_model(form, family, **sizes)
    assert not plain_matrices(weights_of(folder))
    assert_generates(folder, plain, device=device)


@pytest.mark.parametrize(("form", "family"), [("MXFP4", "gpt_oss"), ("block FP8", "qwen3_moe")])
def test_a_checkpoint_answers_as_transformers_does_when_it_reads_the_same_files(tmp_path, form, family):
    folder, _ = quantised_model(form, family)
    assert isinstance(weights_of(folder)["model.layers.1.mlp.experts.down_proj"], Quantised)
    stated = json.loads((folder / "config.json").read_text())["quantization_config"] | {"dequantize": True}
    assert_generates(folder, edited(tmp_path, folder, config={"quantization_config": stated}))


@pytest.mark.parametrize(
    ("form", "family"),
    [
        ("MXFP4", "gpt_oss"),
        ("GPTQ reordered", "qwen2"),  # with biases of its own
        ("GPTQ reordered", "mixtral"),  # whose weights transformers renames
        ("block FP8", "qwen3_5_moe"),  # a wrapper, whose recurrent layers are quantised in part
        ("ModelOpt by tensor", "nemotron_h"),
        ("AWQ", "phi3"),
        ("compressed 4 bits", "qwen2_moe"),  # which is first run as it is
    ],
)
def test_other_families_run_packed(form, family):
    assert_generates(*quantised_model(form, family))


@pytest.mark.parametrize(
    ("form", "family"),
    [("MXFP4", "gpt_oss"), ("AWQ", "qwen3_moe"), ("GPTQ", "t5"), ("ModelOpt by row", "mamba")],
)
def test_the_padded_back_end_runs_them_too(form, family):
    folder, plain = quantised_model(form, family, leaves="shared|relative|A_log")
    assert_generates(folder, plain, backend="padded")


def test_the_twins_run_them():
    assert_generates(*quantised_model("GPTQ reordered", "qwen3_moe"), kernels=twins)


@pytest.mark.parametrize("leaves", ["k_proj|gate_proj", r"experts\.1\.", r"experts.*down_proj"])
def test_some_weights_may_be_left_plain(leaves):
    assert_generates(*quantised_model("AWQ", "qwen3_moe", leaves=leaves))


@pytest.mark.parametrize("family", ["bert", "nomic_bert", "llama"])
def test_a_reward_model_runs_quantised(family):
    folder, plain = quantised_model("compressed 4 bits", family, "reward")
    request = Request(random_ids(20))
    (result,) = start_engine(folder).run([request])
    assert any(isinstance(weight, Quantised) for weight in weights_of(folder).values())
    np.testing.assert_allclose(result.values, reference_scores(plain, request), atol=1e-4)


def test_a_quantised_head_and_embedding_are_read(tmp_path):
    folder, plain = (shutil.copytree(one, tmp_path / one.name) for one in quantised_model("block FP8"))
    _, write = FORMATS["block FP8"]()
    for layer in ("lm_head", "model.embed_tokens"):
        parts, weight = write(load_file(plain / "model.safetensors")[f"{layer}.weight"])
        change_weights(folder, lambda _: {f"{layer}.{name}": part for name, part in parts.items()})  # noqa: B023
        change_weights(plain, lambda _: {f"{layer}.weight": weight})  # noqa: B023
    assert isinstance(weights_of(folder)["lm_head.weight"], Quantised)
    assert_generates(folder, plain)


def test_a_weight_and_its_scales_may_lie_in_different_files(tmp_path):
    source, plain = quantised_model("block FP8", tie_word_embeddings=True)
    folder = edited(tmp_path, source, generation_config={"suppress_tokens": [7]})
    stored = load_file(source / "model.safetensors")
    places = {name: f"{'scales' if 'scale' in name else 'rest'}.safetensors" for name in stored}
    for part in set(places.values()):
        save_file({name: stored[name] for name in stored if places[name] == part}, folder / part)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert_generates(folder, plain)
    assert load(EngineOptions(str(folder), device="cpu")).model.generation_config.suppress_tokens == [7]
    (folder / "scales.safetensors").unlink()
    with pytest.raises(ModelError, match=r"lacks scales\.safetensors"):
        start_engine(folder)


@pytest.mark.parametrize("form", ["block FP8", "compressed FP8 by row", "AWQ", "GPTQ"])
def test_memory_is_counted_before_loading(form):
    folder, _ = quantised_model(form, "qwen3_moe")
    found = describe(EngineOptions(str(folder)), torch.device("cpu"))
    held = sum(weight.nbytes for weight in weights_of(folder).values())
    assert count_bytes(found.files, found.config, found.recipe, "bfloat16") == pytest.approx(held, rel=0.35)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "gpt2", "t5"])
def test_quantize_fp8_rounds_each_row_as_compressed_tensors_does(tmp_path, family):
    _, write = FORMATS["compressed FP8 by row"]()
    source = tiny_model(family)

    def round_each(stored):
        for name, weight in stored.items():
            if weight.ndim > 1 and re.search(r"_proj|\.c_|Attention|Dense", name) and "bias" not in name:
                turned = family == "gpt2" or weight.ndim == 3
                rows = weight.mT if turned else weight
                plain = write(rows.flatten(0, -2))[1].view(rows.shape)
                yield name, (plain.mT if turned else plain).contiguous()

    plain = change_weights(edited(tmp_path, source), lambda stored: dict(round_each(stored)))
    assert not plain_matrices(weights_of(source, quantize="fp8"))
    assert_generates(source, plain, backend="padded" if family == "t5" else "packed", quantize="fp8")


def groups_of(weights, **rest):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights, **rest}}}


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MIXED = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}}


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "auto-round"}, "auto-round"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (
            {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
            "W4A16_NVFP4",
        ),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"blocks of \[128\]"),
        ({"quant_method": "gptq", "bits": 8}, "GPTQ with bits 8"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*down.*": {"bits": 8}}}, "GPTQ with bits 8"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "group_size": "128"}, "groups of 128"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        (groups_of({"type": "int", "num_bits": 8}), "int8 weights"),
        (groups_of(NVFP4), "float4 weights in groups of 16"),
        (groups_of(INT4, input_activations={"type": "int", "num_bits": 8}), "int8 input_activations"),
        (groups_of(INT4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (groups_of(INT4) | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (groups_of(INT4) | {"config_groups": ["x"]}, "malformed"),
    ],
)
def test_any_other_scheme_is_refused_by_name_with_no_weights_at_hand(tmp_path, stated, name):
    folder = edited(tmp_path, tiny_model(), config={"quantization_config": stated})
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=name):
        describe(EngineOptions(str(folder)), torch.device("cpu"))


@pytest.mark.parametrize(
    ("form", "name", "change", "cause"),
    [
        ("block FP8", "weight_scale_inv", lambda x: x[:, :3], "fits no declared block"),
        ("block FP8", "weight_scale_inv", None, "no scales"),
        ("AWQ", "qzeros", None, "qzeros is missing"),
        ("AWQ", "scales", lambda x: x[:, :8], "do not fit its shape"),
        ("AWQ", "scales", lambda x: x[:3], "no declared group size"),
        ("AWQ", "scales", lambda x: x.long(), "scales"),
        ("AWQ", "qweight", lambda x: x.long(), "stored as torch.int64"),
        ("GPTQ", "g_idx", lambda x: x + 1, "g_idx"),
        ("GPTQ", "bias", lambda x: x + 1, "unused"),
        ("GPTQ", "qweight", lambda x: x[:, :8], "config.json says"),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_the_weights_name(tmp_path, form, name, change, cause):
    folder = edited(tmp_path, quantised_model(form)[0])
    stored = load_file(folder / "model.safetensors")
    part = stored.pop(f"{UP}.{name}")
    save_file(
        stored | ({f"{UP}.{name}": change(part).contiguous()} if change else {}), folder / "model.safetensors"
    )
    with pytest.raises(ModelError, match=cause) as refusal:
        start_engine(folder)
    assert UP in str(refusal.value)


def test_what_cannot_be_combined_is_refused(tmp_path):
    folder, _ = quantised_model("AWQ")
    with pytest.raises(ModelError, match=r"already quantised \(AWQ\)"):
        start_engine(folder, quantize="int8")
    stated = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    with pytest.raises(ModelError, match="none of its weights"):
        start_engine(edited(tmp_path, tiny_model(), config=stated))
    with pytest.raises(ModelError, match="Conv1D"):
        start_engine(edited(tmp_path, tiny_model("gpt2"), "gpt2", config=stated))


@pytest.mark.parametrize(
    ("form", "family", "kind"), [("GPTQ", "qwen3_moe", "generation"), ("block FP8", "bert", "embedding")]
)
def test_verify_passes_a_quantised_checkpoint(form, family, kind):
    report = verify(EngineOptions(str(quantised_model(form, family, kind)[0]), device="cpu"))
    assert report.passed and not [check for check in report.checks if "quantised" in check.name]


def test_verify_finds_a_scale_that_the_engine_misapplies(monkeypatch):
    hold = weights.hold

    def spoil(model, *arguments):
        hold(model, *arguments)
        model.get_submodule(UP).weight.scales.mul_(1.1)

    monkeypatch.setattr(weights, "hold", spoil)
    assert not verify(EngineOptions(str(quantised_model("AWQ")[0]), device="cpu")).passed


def test_an_adapter_on_a_quantised_base_answers_as_peft_and_is_verified(tmp_path):
    peft = pytest.importorskip("peft")
    folder, plain = quantised_model("AWQ")
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    merge(tmp_path / "adapter_config.json", {"base_model_name_or_path": str(folder)})
    assert verify(EngineOptions(str(tmp_path), device="cpu")).passed
    adapted.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    assert_generates(tmp_path, merged)

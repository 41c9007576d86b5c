"""What an adapter's folder holds is applied, or refused by name."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from batchyard.engine.loading.files import base_of
from batchyard.engine.loading.loader import describe
from batchyard.engine.model_info import EngineOptions, ModelError
from batchyard.engine.requests import Request, Sampling
from safetensors.torch import load_file, save_file
from support.adapters import assert_follows, engine_with, peft_model, tiny_adapter
from support.engines import greedy, random_ids, start_engine
from support.models import END, EOS, VOCAB_SIZE, tiny_model
from support.recipes import edited, yes_no_model
from transformers import AutoTokenizer

peft = pytest.importorskip("peft")

WEIGHTS, IDS = "adapter_model.safetensors", random_ids(20)
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


def with_weights(folder, change):
    save_file(
        {key: weight.contiguous() for key, weight in change(load_file(folder / WEIGHTS)).items()},
        folder / WEIGHTS,
    )
    return folder


def answer(base, adapter, **options):
    request = replace(greedy(IDS, 4, logprobs=0), adapter="tuned")
    return request, engine_with(base, {"tuned": adapter}, **options).run([request])[0]


def info_of(model, **options):
    found = describe(EngineOptions(str(model), **options), torch.device("cpu"))
    return found.adapters["tuned"].info if found.adapters else found.info


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"task_type": "TOKEN_CLS"}, "task_type TOKEN_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights pissa_niter_4"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_qalora": True}, "use_qalora"),
        ({"not_invented_yet": 0.5}, "not_invented_yet"),
        ({"r": 0}, "r in adapter_config.json"),
        ({"lora_alpha": "16"}, "lora_alpha in"),
        ({"rank_pattern": {"q_(proj": 4}}, "rank_pattern in"),
        ({"target_modules": "*"}, "target_modules in"),
        ({"r": 8}, "has rank 4, but adapter_config.json says 8"),
        ({"use_dora": True}, "lacks the weight .*lora_magnitude_vector"),
        ({"exclude_modules": ["q_proj"]}, "q_proj, which its adapter_config.json does not target"),
        ({"modules_to_save": ["lm_head"]}, "lm_head is among its modules_to_save"),
        ({"task_type": "SEQ_CLS"}, "neither it nor its base has weights for score.weight"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, settings, named):
    with pytest.raises(ModelError, match=named):
        answer(tiny_model(), edited(tmp_path, tiny_adapter(tiny_model()), adapter_config=settings))


def test_pefts_own_defaults_are_taken_and_name_the_base(tmp_path):
    peft.LoraConfig(base_model_name_or_path="some/base").save_pretrained(tmp_path)
    assert base_of(str(tmp_path)) == "some/base"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda weights: {}, "holds no weights"),
        (lambda weights: weights | {f"{QUERIES}.lora_E": torch.ones(4)}, "no place for its weight .*lora_E"),
        (lambda weights: weights | {f"{QUERIES}.lora_magnitude_vector": torch.ones(64)}, "needs the weight"),
        (
            lambda weights: weights | {f"{QUERIES}.lora_A.weight": torch.ones(0)},
            r"lora_A has the shape \[0\]",
        ),
        (lambda weights: weights | {f"{QUERIES}.lora_B.weight": torch.ones(64, 4) / 0}, "not finite"),
        (lambda weights: {k: w for k, w in weights.items() if k != f"{QUERIES}.lora_B.weight"}, "lacks the"),
        (lambda weights: {k.replace("layers.1", "layers.2"): w for k, w in weights.items()}, "layers.2"),
        (
            lambda weights: weights | {"base_model.model.model.embed_tokens.weight": torch.ones(330, 64)},
            "embeds 330 tokens, but its head predicts 320",
        ),
    ],
)
def test_a_weight_that_is_not_applied_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(ModelError, match=named):
        answer(tiny_model(), with_weights(edited(tmp_path, tiny_adapter(tiny_model())), change))


def test_a_wrong_folder_or_base_is_refused(tmp_path):
    base, adapter = tiny_model(), tiny_adapter(tiny_model())
    cut, empty = edited(tmp_path, adapter, "cut"), edited(tmp_path, adapter, "empty")
    (cut / WEIGHTS).write_bytes((cut / WEIGHTS).read_bytes()[:-9])
    (empty / WEIGHTS).unlink()
    moved = edited(tmp_path, adapter, "moved", adapter_config={"base_model_name_or_path": "/gone/base"})
    both = shutil.copytree(adapter, edited(tmp_path, base, "both"), dirs_exist_ok=True)
    parted = edited(tmp_path, both, "parted")
    (parted / "model.safetensors").unlink()
    (parted / "pytorch_model.bin.index.json").write_text("{}")
    for start, named in [
        (lambda: answer(base, base), "has no adapter_config.json"),
        (lambda: answer(base, cut), "is damaged"),
        (lambda: answer(base, empty), f"has no {WEIGHTS}"),
        (lambda: answer(tiny_model("qwen3"), adapter), f"but the base needs .*it was made for {base}"),
        (lambda: start_engine(moved), f"/gone/base .*--lora NAME={moved}"),
        (lambda: start_engine(both), "both a model and an adapter_config.json"),
        (lambda: start_engine(parted), "both a model and an adapter_config.json"),
        (lambda: start_engine(base, lora=(("a", str(adapter)), ("a", str(adapter)))), "a name of its own"),
    ]:
        with pytest.raises(ModelError, match=named):
            start()
    assert answer(base, moved) == answer(base, adapter)


def test_files_as_older_tools_and_editors_saved_them_give_the_same_answer(tmp_path):
    base, adapter = tiny_model(), tiny_adapter(tiny_model())
    old = edited(tmp_path, adapter)
    weights = {key.replace(".weight", ".default.weight"): w for key, w in load_file(old / WEIGHTS).items()}
    torch.save(
        weights | {"v_head.summary.weight": torch.ones(1, 64), "draft.x": torch.ones(1)},
        old / "adapter_model.bin",
    )
    (old / WEIGHTS).unlink()
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 6.0, "enable_lora": None, "merge_weights": False}
    (old / "adapter_config.json").write_text(json.dumps(settings, indent=1), "utf-8-sig", newline="\r\n")
    assert answer(base, old, ignore_weights=("draft.*",)) == answer(base, adapter)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_experts_that_were_trained_apart_get_their_terms(tmp_path, family):
    """transformers 4 had a linear layer for each, and peft converts an adapter of that time as it loads."""
    base, torch_seed = tiny_model(family), torch.Generator().manual_seed(0)
    block, names = (
        ("mlp", ("gate_proj", "up_proj", "down_proj"))
        if family == "qwen3_moe"
        else ("block_sparse_moe", ("w1", "w3", "w2"))
    )
    weights = {}
    for key, weight in load_file(base / "model.safetensors").items():
        if f".{block}." in key:
            for side, shape in (("A", (2, weight.shape[1])), ("B", (len(weight), 2))):
                name = f"base_model.model.{key.removesuffix('weight')}lora_{side}.weight"
                weights[name] = 0.1 * torch.randn(shape, generator=torch_seed)
    peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=[*names, "gate"]).save_pretrained(tmp_path)
    save_file(weights, tmp_path / WEIGHTS)
    assert any(f"experts.3.{names[1]}" in key for key in weights)
    assert_follows(peft_model(base, tmp_path), *answer(base, tmp_path))


def test_the_bases_head_comes_from_the_file_that_its_configuration_names(tmp_path):
    base = tiny_model(kind="reward")
    renamed = edited(tmp_path, base, "renamed", config={"transformers_weights": "own.safetensors"})
    (renamed / "model.safetensors").rename(renamed / "own.safetensors")
    adapter = with_weights(
        edited(tmp_path, tiny_adapter(base, "reward"), adapter_config={"modules_to_save": None}),
        lambda weights: {key: weight for key, weight in weights.items() if "score" not in key},
    )
    engines = [engine_with(each, {"tuned": adapter}, kind="embedding") for each in (base, renamed)]
    usual, found = (engine.run([Request(tuple(IDS), adapter="tuned")])[0] for engine in engines)
    np.testing.assert_array_equal(found.values, usual.values)


def test_an_adapter_of_the_text_model_alone_fits_the_whole_model(tmp_path):
    base, adapter = tiny_model("qwen3_vl"), tiny_adapter(tiny_model("qwen3_vl"), target_modules=["q_proj"])
    renamed = with_weights(
        edited(tmp_path, adapter),
        lambda weights: {k.replace("language_model.", ""): w for k, w in weights.items()},
    )
    assert_follows(peft_model(base, adapter), *answer(base, renamed))


def test_its_own_tokenizer_template_and_generation_settings_count(tmp_path):
    base, source = tiny_model(), tiny_adapter(tiny_model(), vocabulary=VOCAB_SIZE + 1)
    own = edited(
        tmp_path,
        source,
        generation_config={"eos_token_id": END, "temperature": 0.3, "suppress_tokens": [*range(VOCAB_SIZE)]},
    )
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "{{ messages[0].content }}<new>"
    tokenizer.save_pretrained(own)
    partial = edited(tmp_path, source, "partial", tokenizer_config={"eos_token": {"content": "<|end|>"}})
    (partial / "chat_template.jinja").write_text("only {{ messages[0].content }}")
    engine = engine_with(
        base, {"own": own, "partial": partial, "bare": source}, chat_template="the operator's"
    )

    templates = {
        name: engine.tokenizer_files(name)["chat_template.jinja"].decode() for name in engine.adapters
    }
    assert templates == {
        "own": tokenizer.chat_template,
        "partial": "only {{ messages[0].content }}",
        "bare": "the operator's",
    }
    assert [b"<new>" in engine.tokenizer_files(name)["tokenizer.json"] for name in ("own", None)] == [
        True,
        False,
    ]
    assert [info.stop_token_ids for info in engine.adapters.values()] == [[EOS, END], [EOS, END], [EOS]]
    assert engine.adapters["own"].sampling_defaults == {"temperature": 0.3} != engine.info.sampling_defaults
    request = greedy(IDS, 3, stop=("<new><new>",), model_rules=True)
    results = engine.run([replace(request, adapter=name) for name in ("own", None, "nobody")])
    assert results[0].choices[0].token_ids == (VOCAB_SIZE, VOCAB_SIZE)
    assert results[1] == start_engine(base).run([request])[0]
    assert results[2].message == "there is no adapter nobody"
    new = Request((VOCAB_SIZE,), Sampling(1))
    assert [hasattr(one, "code") for one in engine.run([new, replace(new, adapter="own")])] == [True, False]


def test_a_classifiers_labels_have_the_names_that_it_saved(tmp_path):
    names = {"id2label": {"0": "bad", "1": "fair", "2": "good"}, "problem_type": "multi_label_classification"}
    info = info_of(edited(tmp_path, tiny_adapter(tiny_model(), "reward", labels=3), config=names))
    assert (info.kind, info.labels, info.label_function) == ("reward", ["bad", "fair", "good"], "sigmoid")


def test_its_identity_is_that_of_its_files_and_its_bases(tmp_path):
    base, adapter = tiny_model(), tiny_adapter(tiny_model())

    def beside(model, path):
        return info_of(model, lora=(("tuned", str(path)),)).fingerprint

    assert (
        info_of(adapter).fingerprint
        == beside(base, adapter)
        == beside(base, edited(tmp_path, adapter, "copy"))
    )
    others = [
        info_of(base).fingerprint,
        beside(base, tiny_adapter(base, seed=1)),
        beside(base, edited(tmp_path, adapter, "scaled", adapter_config={"lora_alpha": 7})),
        beside(edited(tmp_path, base, "base", config={"rms_norm_eps": 1e-3}), adapter),
    ]
    assert len({beside(base, adapter), *others}) == 5
    assert engine_with(base, {"tuned": adapter}).info == start_engine(base).info


def test_what_sentence_transformers_saved_keeps_its_own_modules(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    base, texts = tiny_model("qwen3"), ["the river is in the north", "ten"]
    embedder = library.SentenceTransformer(str(base), device="cpu", prompts={"query": "Q: "})
    embedder[1].pooling_mode = "mean"
    reranker = library.CrossEncoder(str(scorer := yes_no_model(tmp_path)), device="cpu")
    for name, model in (("embedder", embedder), ("reranker", reranker)):
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
        model.save(str(tmp_path / name), create_model_card=False)

    engine = engine_with(base, {"tuned": tmp_path / "embedder"})
    rows = [embedder.preprocess([text])["input_ids"][0].tolist() for text in texts]
    results = engine.run([Request(tuple(ids), adapter="tuned") for ids in rows])
    np.testing.assert_allclose([result.values for result in results], embedder.encode(texts), atol=1e-4)
    assert engine.adapters["tuned"].prompts["query"] == "Q: "
    ids = tuple(reranker.preprocess([tuple(texts)])["input_ids"][0].tolist())
    (result,) = engine_with(scorer, {"tuned": tmp_path / "reranker"}, kind="generation").run(
        [Request(ids, adapter="tuned")]
    )
    np.testing.assert_allclose(
        result.values, reranker.predict([tuple(texts)], activation_fn=torch.nn.Identity()), atol=1e-4
    )

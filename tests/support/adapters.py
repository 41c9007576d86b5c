"""Adapters that peft trains nothing into but noise and saves, and peft's own answers: one row at a time."""

import functools
import hashlib
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from support.engines import start_engine

_TASKS = {"generation": "CAUSAL_LM", "reward": "SEQ_CLS", "embedding": "FEATURE_EXTRACTION"}


def plain_model(base, kind, vocabulary=None, labels=1):
    config = transformers.AutoConfig.from_pretrained(base)
    generator = "ImageTextToText" if hasattr(config, "vision_config") else "CausalLM"
    generator = "Seq2SeqLM" if config.is_encoder_decoder else generator
    suffix = {"generation": f"For{generator}", "reward": "ForSequenceClassification", "embedding": ""}[kind]
    sizes = {"num_labels": labels, "ignore_mismatched_sizes": True} if kind == "reward" else {}
    auto = getattr(transformers, f"AutoModel{suffix}")
    model = auto.from_pretrained(base, dtype=torch.float32, attn_implementation="eager", **sizes)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def tiny_adapter(
    base, kind="generation", *, seed=0, vocabulary=None, labels=1, saves_ends="auto", **settings
):
    """The folder of an adapter, made once. `settings` are LoraConfig's. Copy it before changing it."""
    recipe = repr((base, kind, seed, vocabulary, labels, saves_ends, sorted(settings.items()))).encode()
    home = Path(tempfile.gettempdir()) / "batchyard-test-models"
    folder = home / f"adapter-{hashlib.sha256(recipe + Path(__file__).read_bytes()).hexdigest()[:12]}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=home))
        with warnings.catch_warnings(action="ignore"):
            _trained(base, kind, seed, vocabulary, labels, settings).save_pretrained(
                draft, save_embedding_layers=saves_ends
            )
        try:
            draft.rename(folder)
        except OSError:  # another test process was first
            shutil.rmtree(draft)
    return folder


def _trained(base, kind, seed, vocabulary, labels, settings):
    import peft

    torch.manual_seed(seed)
    task = "SEQ_2_SEQ_LM" if "t5" in Path(base).name else _TASKS[kind]
    usual = {"task_type": task, "r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    model = peft.get_peft_model(
        plain_model(base, kind, vocabulary, labels), peft.LoraConfig(**usual | settings)
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight += (0.02 if "lora_embedding" in name else 0.1) * torch.randn(weight.shape)
    return model


@functools.cache
def peft_model(base, adapter, kind="generation", vocabulary=None, labels=1):
    import peft

    with warnings.catch_warnings(action="ignore"):
        model = peft.PeftModel.from_pretrained(plain_model(base, kind, vocabulary, labels), adapter)
    return model.eval().requires_grad_(False)


def engine_with(base, adapters, device="cpu", **options):
    return start_engine(
        base, device, lora=tuple((name, str(path)) for name, path in adapters.items()), **options
    )


def assert_follows(model, request, result, tolerance=2e-4):
    """The answer is `model`'s greedy one, with its logprobs."""
    choice, prompt = result.choices[0], request.token_ids
    ids = torch.tensor([prompt + choice.token_ids[:-1]])
    if model.config.is_encoder_decoder:
        opened = torch.tensor([(model.config.decoder_start_token_id, *choice.token_ids[:-1])])
        logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=opened).logits[0]
    else:
        logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :]
    best = logits.log_softmax(-1).max(-1)
    assert choice.token_ids == tuple(best.indices.tolist()), request.adapter
    ours = torch.tensor([entry.logprob for entry in choice.logprobs])
    torch.testing.assert_close(ours, best.values, rtol=0, atol=tolerance)

"""Tiny seeded models that take images, each with its family's own processor, and drawn pictures for them."""

import copy
import functools
import hashlib
import json
import random
import shutil
import tempfile
from pathlib import Path
from unittest import mock
from weakref import WeakKeyDictionary

from support import families, models
from support.families import DECODERS, WRAPPERS
from support.models import VOCAB_SIZE, _build_model, _build_tokenizer

_preparers = WeakKeyDictionary()

_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 4}
_QWEN = {"hidden_size": 32, "intermediate_size": 40, "depth": 3, "num_heads": 2, "patch_size": 4}
_QWEN_IMAGES = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}, **_HALF}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "boi_token": "<|vision_start|>",
    "eoi_token": "<|vision_end|>",
}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<image>", "eoi_token": "</image>"}
_LLAMA = {**DECODERS["llama"], "model_type": "llama"}
_CLIP = {**_SIGLIP, "model_type": "clip_vision_model", "patch_size": 8}
_CLIP_IMAGES = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_CLIP_PROCESSOR = {
    "patch_size": 8,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}


def _family(processor, images, text, vision, *, tokens=None, shows=None, own=None, **config):
    tokens = tokens or {"image_token": "<image>"}
    return {
        "config": {"text_config": text, "vision_config": vision, **config},
        "processor": {"processor_class": f"{processor}Processor", **(own or {})},
        "images": {"image_processor_type": f"{images[0]}ImageProcessor", **images[1]},
        "tokens": tokens,
        "shows": shows or tokens["image_token"],
    }


def _tiled(name):
    images = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, **_HALF}
    tokens = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    tokens |= {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
    tokens |= {f"tile_{r}{c}_token": f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)}
    own = {"image_seq_len": 16}
    return _family(name, (name, images), _LLAMA, _SIGLIP, tokens=tokens, own=own, scale_factor=2)


def _qwen(text, processor="Qwen3VL", **vision):
    vision = {**_QWEN, "out_hidden_size": 64, "num_position_embeddings": 36, **vision}
    shows = "<|vision_start|><|image_pad|><|vision_end|>"
    return _family(processor, ("Qwen2VL", _QWEN_IMAGES), text, vision, tokens=_QWEN_TOKENS, shows=shows)


def _gemma3(**images):
    images = {"size": {"height": 32, "width": 32}, **images}
    text, vision = DECODERS["gemma3_text"], {**_SIGLIP, "patch_size": 2, "vision_use_head": False}
    return _family(
        "Gemma3", ("Gemma3", images), text, vision, tokens=_GEMMA_TOKENS, shows="<image>",
        own={"image_seq_length": 64}, model_type="gemma3", mm_tokens_per_image=64,
    )  # fmt: skip


def _gemma4(text, **vision):
    vision |= {name: value for name, value in _SIGLIP.items() if name != "image_size"}
    vision |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128}
    tokens = _GEMMA_TOKENS | {"audio_token": "<sound>", "boa_token": "<audio>", "eoa_token": "</audio>"}
    images = ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70})
    return _family("Gemma4", images, text, vision, tokens=tokens, model_type="gemma4")


_QWEN2_VL_TEXT = {
    **DECODERS["llama"],
    "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]},
}
_GRIDS = {"image_grid_pinpoints": [[32, 64], [64, 32], [96, 32]]}

LISTED = {  # a Gemma's image is longer than its window
    "idefics3": _tiled("Idefics3"),
    "smolvlm": _tiled("SmolVLM"),
    "qwen3_vl": _qwen(
        WRAPPERS["qwen3_vl"]["text_config"] | {"num_hidden_layers": 3}, deepstack_visual_indexes=[0, 1]
    ),
    "qwen3_5": _qwen(DECODERS["qwen3_5_text"]),
    "qwen3_5_moe": _qwen(DECODERS["qwen3_5_moe_text"]),
    "gemma3": _gemma3(),
    "gemma4": _gemma4(DECODERS["gemma4_dense"]),
    "gemma4_edge": _gemma4(
        DECODERS["gemma4_edge"] | {"use_bidirectional_attention": None, "vocab_size_per_layer_input": 336},
        use_clipped_linears=True,
    ),
}
OTHERS = {
    "llava": _family("Llava", ("CLIP", _CLIP_IMAGES), _LLAMA, _CLIP, own=_CLIP_PROCESSOR),
    "llava_next": _family(
        "LlavaNext", ("LlavaNext", _CLIP_IMAGES | _GRIDS), _LLAMA, _CLIP, own=_CLIP_PROCESSOR, **_GRIDS
    ),
    "qwen2_5_vl": _qwen(_QWEN2_VL_TEXT, "Qwen2_5_VL", window_size=16, fullatt_block_indexes=[1]),
}
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}SHOWS{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def sighted_model(family="idefics3"):
    """The folder of a model with random weights, made once. Copy it before changing it."""
    sources = b"".join(Path(name).read_bytes() for name in (__file__, models.__file__, families.__file__))
    home = Path(tempfile.gettempdir()) / "batchyard-test-models"
    folder = home / f"{family}-sighted-{hashlib.sha256(sources).hexdigest()[:10]}"
    if not folder.exists():
        home.mkdir(exist_ok=True)
        _write(family, draft := Path(tempfile.mkdtemp(dir=home)))
        try:
            draft.rename(folder)
        except OSError:  # another test process was first
            shutil.rmtree(draft)
    return folder


def _write(family, folder):
    recipe = copy.deepcopy((LISTED | OTHERS)[family])
    tokenizer = _build_tokenizer("llama", adds_bos=False)
    tokenizer.add_tokens(list(recipe["tokens"].values()), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("SHOWS", recipe["shows"])
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    for name, content in [
        ("tokenizer_config", settings | {"extra_special_tokens": recipe["tokens"]}),
        ("processor_config", recipe["processor"]),
        ("preprocessor_config", recipe["images"]),
    ]:
        (folder / f"{name}.json").write_text(json.dumps(content))

    shape = {
        "model_type": family,
        "image_token_id": VOCAB_SIZE,
        "pad_token_id": models.PAD,
        **recipe["config"],
    }
    with (
        mock.patch.dict(models._SHAPES, mistral3=shape),  # any that is built as an image model
        mock.patch.object(models, "VOCAB_SIZE", VOCAB_SIZE + 16),
    ):
        _build_model("mistral3", "generation", {}).save_pretrained(folder)


@functools.cache
def drawing(seed, size=(96, 72)):
    """Coloured shapes, which differ from one seed to the next."""
    from PIL import Image, ImageDraw

    rng, image = random.Random(seed), Image.new("RGB", size, "white")
    for _ in range(12):
        left, top = rng.randrange(size[0]), rng.randrange(size[1])
        box = (left - size[0] // 5, top - size[1] // 5, left + size[0] // 6, top + size[1] // 6)
        shape = rng.choice([ImageDraw.Draw(image).ellipse, ImageDraw.Draw(image).rectangle])
        shape(box, fill=tuple(rng.choices(range(256), k=3)))
    return image


def asking(*parts):
    """A user's turn of texts and PIL images, as transformers' processors take it."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def request_for(engine, messages, sampling=None, **fields):
    """As the service makes it, with the engine's own files."""
    from batchyard.engine.requests import Request
    from batchyard.engine.vision.preparing import Preparer

    if engine not in _preparers:
        _preparers[engine] = Preparer(engine.tokenizer_files(), engine.info)
    preparer, tokenizer = _preparers[engine], engine.tokenizer
    pictures = [
        preparer.prepare(hashlib.sha256(image.tobytes()).hexdigest(), lambda image=image: image)
        for image in _images_of(messages)
    ]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(preparer.expand(prompt, pictures), add_special_tokens=False)
    return Request(tuple(ids), sampling, images=tuple(pictures), **fields)


def plain_inputs(folder, messages):
    """What transformers' processor makes of the whole conversation at once."""
    processor, images = _processor(folder), _images_of(messages)
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    made = processor(
        text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
    )
    return dict(made)


def plain_logprobs(folder, messages, answer=()):
    """[tokens, vocabulary]: what follows each token of the prompt and of the answer, in one forward pass."""
    import torch
    from support.engines import reference_model

    inputs = plain_inputs(folder, messages)
    del inputs["attention_mask"]
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        more = answer if name == "input_ids" else [0] * len(answer)
        inputs[name] = torch.cat([inputs[name], inputs[name].new_tensor([more])], 1)
    return reference_model(folder)(**inputs, use_cache=False).logits[0].log_softmax(-1)


@functools.cache
def _processor(folder):
    from batchyard.engine.model_info import EngineOptions
    from batchyard.engine.verify.reference import load_processor

    return load_processor(EngineOptions(str(folder)))


def _images_of(messages):
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    return [part["image"] for part in parts if part["type"] == "image"]

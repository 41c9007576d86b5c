import subprocess
import sys

import pytest
from batchyard.engine.loading.tokenizer_files import saved_files
from batchyard.engine.model_info import ModelError
from batchyard.translation import encoding
from batchyard.translation.tokenizer import TextError, Tokenizer
from support.models import tiny_model
from support.translating import encode
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

HUB_MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "google/flan-t5-small",
]
TEXTS = [
    "Hello, World !",
    "  two  spaces\n\ttab ",
    "naïve 🙂 日本語\u2028\0",
    "river " * 400,
    "I noon, ------- 0000000 ---0000000..ss-----------aa",
    "a [SEP] </s> <|im_end|>",
]


@pytest.mark.parametrize("name", HUB_MODELS)
def test_ids_and_text_equal_auto_tokenizers(name):
    reference = AutoTokenizer.from_pretrained(name)
    tokenizer = Tokenizer(saved_files(reference))
    for text in TEXTS:
        cut = encoding.cut(tokenizer, encode(tokenizer, text, TEXTS[3]), 32, "left")
        reference.truncation_side = "left"
        assert cut.token_ids == reference(text, TEXTS[3], truncation=True, max_length=32).input_ids
        token_ids = reference(text).input_ids
        assert encode(tokenizer, text).token_ids == token_ids
        assert tokenizer.decode(token_ids) == reference.decode(token_ids)
        pair, expected = (
            encode(tokenizer, "query", text),
            reference("query", text, return_token_type_ids=True),
        )
        assert (pair.token_ids, pair.token_type_ids) == (expected.input_ids, expected.token_type_ids)


def test_it_loads_without_torch():
    script = (
        "import pathlib, sys; from batchyard.translation.translator import Tokenizer\n"
        "files = {path.name: path.read_bytes() for path in pathlib.Path(sys.argv[1]).iterdir()}\n"
        "tokenizer = Tokenizer(files)\n"
        "chat = tokenizer.render_chat([{'role': 'user', 'content': 'Hi'}], add_generation_prompt=True)\n"
        "tokenizer.response_parser({'start_anchor': 'a', 'fields': {'content': {}}}, prefix='a').feed('b');"
        "tokenizer.decode(tokenizer.ids([chat])[0]), tokenizer.seams; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny_model()], text=True) == "False\n"


@pytest.fixture(scope="module")
def sentencepiece():
    vocabulary = ["<unk>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE(
        dict(zip(vocabulary, range(999), strict=False)), [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    backend = Backend(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(saved_files(PreTrainedTokenizerFast(tokenizer_object=backend)))


def test_a_continuation_keeps_the_space_that_sentencepiece_drops(sentencepiece):
    token_ids = encode(sentencepiece, "b a").token_ids
    assert sentencepiece.decode(token_ids) == "b a"
    assert sentencepiece.decode_continuation(token_ids) == " b a"


def test_token_bytes_join_to_the_text(sentencepiece):
    byte_level = Tokenizer(saved_files(AutoTokenizer.from_pretrained(tiny_model())))
    text = " b 🙂\0é\xad\n日"
    for tokenizer in (sentencepiece, byte_level):
        assert b"".join(map(tokenizer.token_bytes, encode(tokenizer, text).token_ids)) == text.encode()


def test_half_a_surrogate_pair_is_named(sentencepiece):
    with pytest.raises(TextError, match=r"\\ud83d"):
        encode(sentencepiece, "cut \ud83d")


def test_a_tokenizers_own_code_does_not_run_untrusted():
    with pytest.raises(ModelError, match="own code"):
        Tokenizer({"tokenizer.json": b"{}", "tokenization_own.py": b"raise SystemExit"})

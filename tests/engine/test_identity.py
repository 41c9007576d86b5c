"""A model's fingerprint follows what changes its answers, and nothing else."""

import hashlib
import shutil

import pytest
import torch
import transformers
from batchyard.engine.loading.loader import describe
from batchyard.engine.model_info import EngineOptions
from safetensors.torch import load_file
from support.engines import start_engine
from support.models import MAX_LENGTH, tiny_model
from support.recipes import edited
from support.releases import first_release_revision

STRAYS = ("notes.txt", "trainer_state.json", "training_args.bin", "train.py", "optimizer.safetensors")


def info_of(folder, **options):
    return describe(EngineOptions(str(folder), **options), torch.device("cpu")).info


def saved(tmp_path, layout):
    """A folder in which loading reads every file."""
    if layout == "embedder":
        return edited(tmp_path, tiny_model("bert", "embedding"))
    folder = edited(tmp_path, tiny_model())
    weights = folder / "model.safetensors"
    if layout == "shards":
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
        weights.unlink()
        model.save_pretrained(folder, max_shard_size="100KB")
        assert len(list(folder.glob("*.safetensors"))) > 1
    elif layout == "pickle":
        torch.save(load_file(weights), folder / "pytorch_model.bin")
        weights.unlink()
    return folder


@pytest.mark.parametrize("layout", ["plain", "shards", "pickle", "embedder"])
def test_every_file_that_loading_reads_counts_and_no_other(tmp_path, layout):
    folder = saved(tmp_path, layout)
    own = sorted(path for path in folder.rglob("*") if path.is_file())
    revisions = [info_of(folder).revision]
    assert revisions == [first_release_revision(folder)]
    for name in (*STRAYS, *["pytorch_model.bin"] * (layout != "pickle")):
        (folder / name).write_text("{}")
    assert revisions == [info_of(shutil.copytree(folder, tmp_path / "copy")).revision]
    for path in own:
        path.write_bytes(path.read_bytes() + b" ")
        revisions.append(info_of(folder).revision)
    assert len(set(revisions)) == len(own) + 1


def test_a_vocabulary_that_is_a_text_file_counts(tmp_path):
    folder = edited(tmp_path, tiny_model("bert", "reward"))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    revisions = set()
    for word in ("river", "sea"):
        (folder / "vocab.txt").write_text(f"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n{word}\n")
        revisions.add(info_of(folder).revision)
    assert len(revisions) == 2


def test_a_models_own_code_counts_only_when_it_runs(tmp_path):
    folder = edited(tmp_path, tiny_model(), config={"auto_map": {"AutoModelForCausalLM": "own.Model"}})
    seen = []
    for source in ("scale = 1", "scale = 2"):
        (folder / "own.py").write_text(source)
        seen.append([info_of(folder, trust_remote_code=trusted).fingerprint for trusted in (False, True)])
    assert seen[0][0] == seen[1][0]
    assert len({*seen[0], *seen[1]}) == 3
    assert info_of(tiny_model(), trust_remote_code=True) == info_of(tiny_model())


def test_the_first_releases_revision_is_known_again_unless_the_model_has_changed(tmp_path):
    folder = saved(tmp_path, "embedder")
    (folder / "eval.json").write_text("{}")
    former = first_release_revision(folder)
    assert info_of(folder).revision != former
    for name in STRAYS:
        assert info_of(folder, former_revision=former).former_revision == former
        (folder / name).write_text(name)
    assert info_of(folder, former_revision=hashlib.sha1(b"another").hexdigest()).former_revision is None

    for change in ("special_tokens_map.json", "model.safetensors"):  # one that is new, and one that is not
        copy = shutil.copytree(folder, tmp_path / change)
        with (copy / change).open("ab") as file:
            file.write(b"{}")
        assert info_of(copy, former_revision=former).former_revision is None


def test_a_length_counts_only_if_the_operator_chose_it_and_the_back_end_never():
    alike = [{}, {"cache_tokens": 384}, {"backend": "padded"}, {"max_model_len": MAX_LENGTH}]
    infos = [start_engine(tiny_model(), **options).info for options in alike]
    assert [info.max_length for info in infos] == [MAX_LENGTH, 256, MAX_LENGTH, MAX_LENGTH]
    (fingerprint,) = {info.fingerprint for info in infos}
    assert start_engine(tiny_model(), max_model_len=256).info.fingerprint != fingerprint

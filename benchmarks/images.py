"""Times questions about pictures on SmolVLM-256M-Instruct beside its peers, or follows its memory.

    python benchmarks/images.py [--vllm PYTHON] [--pictures 32] [--edge 512] [--skip NAME ...]
    python benchmarks/images.py --memory 32 320

The pictures are drawn, as JPEG files of 640x480, and each is asked four questions. Every side decodes and
resizes them within its time, decodes greedily in the same number type, and has its model loaded before.
`--edge` is the processor's `longest_edge`: 512 makes one tile of a picture, and its own 2048 makes 13.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = (
    "Describe this picture in detail.",
    "Which shapes are there, and in which colours?",
    "What does the text say?",
    "Is there a red circle?",
)
MAX_TOKENS = 64
BATCH = 32  # rows in one call of `generate`

Row = tuple[Path, str]
Run = Callable[[list[Row]], list[str]]


def draw(folder: Path, count: int, first_seed: int = 0) -> list[Path]:
    folder.mkdir()
    for seed in range(first_seed, first_seed + count):
        rng, image = random.Random(seed), Image.new("RGB", (640, 480), "white")
        pen = ImageDraw.Draw(image)
        for left in rng.sample([30, 230, 430], rng.randint(1, 3)):
            top, size = rng.randrange(120, 280), rng.randrange(100, 180)
            colour = rng.choice(["red", "green", "blue", "orange", "purple", "black"])
            rng.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), fill=colour)
        pen.text((40, 20), f"{rng.choice(['Gate', 'Room', 'Page', 'Dock'])} {seed}", "black", font_size=64)
        image.save(folder / f"{seed:05}.jpg", quality=90)
    return sorted(folder.iterdir())


def with_edge(edge: int) -> Path:
    """The published files, with that size in the processor's. vLLM keeps what it compiles by this path."""
    from huggingface_hub import snapshot_download

    folder = Path(tempfile.gettempdir(), f"batchyard-smolvlm-{edge}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for path in Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])).iterdir():
        if path.name == "preprocessor_config.json":
            settings = json.loads(path.read_bytes()) | {"size": {"longest_edge": edge}}
            (folder / path.name).write_text(json.dumps(settings))
        else:
            (folder / path.name).symlink_to(path)
    return folder


def prompt(tokenizer: Any, question: str) -> str:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def opened(path: Path) -> Image.Image:
    return Image.open(path).convert("RGB")


@contextmanager
def engine(model: str, dtype: str) -> Iterator[Run]:
    from batchyard.engine.engine import Engine
    from batchyard.engine.model_info import EngineOptions
    from batchyard.engine.requests import Request, Sampling
    from batchyard.engine.vision.preparing import Preparer

    loaded = Engine.load(EngineOptions(model, device="cpu", dtype=dtype))
    preparer, tokenizer = Preparer(loaded.tokenizer_files(), loaded.info), loaded.tokenizer
    sampling = Sampling(MAX_TOKENS, temperature=0, stop_token_ids=frozenset(loaded.info.stop_token_ids))

    def request(path: Path, question: str) -> Request:
        picture = preparer.prepare(hashlib.sha256(path.read_bytes()).hexdigest(), lambda: opened(path))
        text = preparer.expand(prompt(tokenizer, question), [picture])
        return Request(tuple(tokenizer.encode(text, add_special_tokens=False)), sampling, images=(picture,))

    def run(rows: list[Row]) -> list[str]:
        answers = [result.choices[0].token_ids for result in loaded.run([request(*row) for row in rows])]
        return tokenizer.batch_decode(answers, skip_special_tokens=True)

    yield run


@contextmanager
def service(model: str, dtype: str) -> Iterator[Run]:
    """From the submission of a table of paths until the answers are back."""
    import batchyard

    with batchyard.serve(model=model, device="cpu", dtype=dtype) as client:

        def run(rows: list[Row]) -> list[str]:
            job = client.submit(
                [{"image": str(path), "question": question} for path, question in rows],
                model="model", image_column="image", template="{question}", output_column="answer",
                max_tokens=MAX_TOKENS, temperature=0,
            )  # fmt: skip
            job.wait()
            return job.to_arrow()["answer"].to_pylist()

        yield run


@contextmanager
def plain_transformers(model: str, dtype: str) -> Iterator[Run]:
    """Rows with one question share a batch, so that none is padded and their answers are of like length."""
    import transformers

    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    processor = transformers.AutoProcessor.from_pretrained(model, padding_side="left")

    def run(rows: list[Row]) -> list[str]:
        order, answers = sorted(rows, key=lambda row: row[1]), {}
        for batch in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
            texts = [prompt(processor.tokenizer, question) for _, question in batch]
            images = [[opened(path)] for path, _ in batch]
            inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
            tokens = network.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
            texts = processor.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
            answers.update(zip(batch, texts, strict=True))
        return [answers[row] for row in rows]

    yield run


@contextmanager
def vllm(model: str, dtype: str) -> Iterator[Run]:
    """Compiled, with its caches of prefixes and of images, as it is by default."""
    from vllm import LLM, SamplingParams

    limits = {"max_model_len": 2048, "max_num_seqs": 128, "limit_mm_per_prompt": {"image": 1}}
    llm = LLM(model, dtype=dtype, skip_mm_profiling=True, **limits)

    def run(rows: list[Row]) -> list[str]:
        images = {path: opened(path) for path in {path for path, _ in rows}}
        prompts = [
            {"prompt": prompt(llm.get_tokenizer(), question), "multi_modal_data": {"image": images[path]}}
            for path, question in rows
        ]
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=MAX_TOKENS), use_tqdm=False)
        return [result.outputs[0].text for result in results]

    yield run


CONTENDERS = {"engine": engine, "service": service, "transformers": plain_transformers, "vllm": vllm}


def take_turn(name: str, scratch: Path, dtype: str) -> None:
    rows = [(path, question) for path in sorted((scratch / "pictures").iterdir()) for question in QUESTIONS]
    with CONTENDERS[name](str((scratch / "model").resolve()), dtype) as run:
        run([(path, QUESTIONS[-1]) for path in (scratch / "warming").iterdir()])
        started = time.perf_counter()
        answers = run(rows)
        (scratch / f"{name}.json").write_text(json.dumps([time.perf_counter() - started, answers]))


def peak_bytes(command: list[Any], environment: dict[str, str], log: Path) -> int:
    """Runs it to its end. The memory is that of all its processes, with shared pages counted once."""
    with log.open("wb") as sink:
        process, peak = psutil.Popen(command, env=os.environ | environment, stdout=sink, stderr=sink), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(one.memory_full_info().pss for one in family))
        time.sleep(1)
    if process.returncode:
        sys.exit(f"{command} failed:\n{log.read_text(errors='replace')[-4000:]}")
    return peak


def compare(scratch: Path, flags: argparse.Namespace) -> None:
    from cpu import vllm_environment

    draw(scratch / "pictures", flags.pictures)
    draw(scratch / "warming", 1, first_seed=flags.pictures)
    first: tuple[float, list[str]] | None = None
    for name in [name for name in CONTENDERS if name not in flags.skip and (name != "vllm" or flags.vllm)]:
        python, extra = (flags.vllm, vllm_environment(flags.vllm)) if name == "vllm" else (sys.executable, {})
        command = [python, __file__, "--turn", name, scratch, "--dtype", flags.dtype]
        peak = peak_bytes(command, extra, scratch / "log")
        seconds, answers = json.loads((scratch / f"{name}.json").read_bytes())
        first = first or (seconds, answers)
        # In half precision a near-tie sends a long answer another way, so only its start is compared.
        same = sum(a.strip()[:20] == b.strip()[:20] for a, b in zip(first[1], answers, strict=True))
        print(
            f"{name:14}{seconds:7.1f} s{len(answers) / seconds:6.2f} rows/s{seconds / first[0]:6.2f} x"
            f"{peak / 1e9:5.1f} GB  {sum(map(len, answers)):,} characters; {same} start alike",
            flush=True,
        )
        assert same >= 0.6 * len(answers), "the answers disagree"


def follow_memory(scratch: Path, flags: argparse.Namespace) -> None:
    """One command takes a folder to a file of captions. Its KV cache is small: any job fills that in time."""
    import pyarrow.parquet as pq

    for count in flags.memory:
        draw(folder := scratch / str(count), count)
        command = [
            sys.executable, "-P", "-m", "batchyard", "run", folder, "--model", scratch / "model",
            "--image-column", "image", "--template", QUESTIONS[0], "-p", "max_tokens=16",
            "--shape", "columns", "--cache-tokens", "4096", "--device", "cpu",
            "--dtype", flags.dtype, "--output-column", "caption", "-o", f"{folder}.parquet",
        ]  # fmt: skip
        peak = peak_bytes(command, {}, scratch / "log")
        assert sum(map(bool, pq.read_table(f"{folder}.parquet")["caption"].to_pylist())) == count
        print(f"{count:5} pictures{peak / 1e9:6.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pictures", type=int, default=32)
    parser.add_argument("--edge", type=int, default=512)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--vllm", type=Path, help="the python of an environment that has vLLM")
    parser.add_argument("--skip", nargs="*", default=[], help="contenders to leave out")
    parser.add_argument("--memory", type=int, nargs="+", help="how many pictures to caption, in turn")
    parser.add_argument("--turn", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.turn:
        return take_turn(flags.turn[0], Path(flags.turn[1]), flags.dtype)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").symlink_to(with_edge(flags.edge))
        return (follow_memory if flags.memory else compare)(Path(folder), flags)


if __name__ == "__main__":
    main()

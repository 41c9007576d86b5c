"""Runs one workload on one system, in a process of its own: contenders.py NAME WORKLOAD.json REPORT.json

It takes a turn for each line of its input. Each time, a contender starts with an empty cache and yields a
function from rows to outputs, which is timed with its tokenizing.
"""

import functools
import gc
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workloads import ONNX_INT8, Workload

Run = Callable[[list[Any]], list[Any]]


def encode(tokenizer: Any, work: Workload, rows: list[Any]) -> list[list[int]]:
    if work.kind == "embedding":
        return tokenizer(rows).input_ids
    return tokenizer.apply_chat_template(
        rows, add_generation_prompt=work.kind == "generation", return_dict=False
    )


@contextmanager
def engine(work: Workload, **options: Any) -> Iterator[Run]:
    from batchyard.engine.engine import Engine
    from batchyard.engine.model_info import EngineOptions
    from batchyard.engine.requests import Request, Sampling

    loaded = Engine.load(EngineOptions(work.model, device="cpu", dtype=work.dtype, **options))
    stops = frozenset(loaded.info.stop_token_ids)
    sampling = Sampling(work.max_tokens, temperature=0, stop_token_ids=stops) if work.max_tokens else None

    def run(rows: list[Any]) -> list[Any]:
        results = loaded.run([Request(tuple(ids), sampling) for ids in encode(loaded.tokenizer, work, rows)])
        if not sampling:
            return [result.values.tolist() for result in results]
        return loaded.tokenizer.batch_decode(
            [r.choices[0].token_ids for r in results], skip_special_tokens=True
        )

    yield run


@contextmanager
def service(work: Workload, *more_flags: str, one_row_jobs: bool = False) -> Iterator[Run]:
    """`batchyard serve`, from the first submission until the last result has been downloaded."""
    import httpx2
    import pyarrow as pa
    import pyarrow.parquet as pq

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    params = {"max_tokens": work.max_tokens, "temperature": 0} if work.max_tokens else {}

    def submit(rows: list[Any]) -> str:
        inputs = [{"input" if work.kind == "embedding" else "messages": row} for row in rows]
        job = {"kind": work.kind, "model": "model", "inputs": inputs, "params": params}
        return client.post("/v1/jobs", json=job).raise_for_status().json()["id"]

    def finish(job: str) -> list[Any]:
        while client.get(f"/v1/jobs/{job}").json()["status"] != "completed":
            time.sleep(0.3)
        if work.kind == "embedding":  # as the manual advises for vectors
            table = client.get(f"/v1/jobs/{job}/export", params={"format": "parquet"}).content
            vectors = pq.read_table(pa.BufferReader(table))["embedding"].combine_chunks()
            return list(vectors.flatten().to_numpy().reshape(len(vectors), -1))
        lines = client.get(f"/v1/jobs/{job}/export", params={"format": "jsonl"}).content.splitlines()
        return [_output(json.loads(line)["response"]["body"]) for line in lines]

    def run(rows: list[Any]) -> list[Any]:
        jobs = [submit([row]) for row in rows] if one_row_jobs else [submit(rows)]
        return [output for job in jobs for output in finish(job)]

    def ready() -> bool:
        with suppress(httpx2.TransportError):
            return client.get("/ready", params={"model": "model"}).is_success
        return False

    flags = ["--port", str(port), "--device", "cpu", "--dtype", work.dtype, *more_flags, "--data-dir"]
    with tempfile.TemporaryDirectory() as data:
        server = subprocess.Popen(
            [sys.executable, "-m", "batchyard", "serve", f"model={work.model}", *flags, data]
        )
        try:
            while not ready():
                assert server.poll() is None, "the service did not start"
                time.sleep(0.5)
            yield run
        finally:
            server.terminate()
            server.wait()


def _output(body: Any) -> Any:
    return body["choices"][0]["message"]["content"] if "choices" in body else body["data"][0]["logits"]


@contextmanager
def plain_transformers(work: Workload) -> Iterator[Run]:
    """Sorted by length, in batches of 64 to generate and of 8 to score."""
    import torch
    import transformers

    generates = work.kind == "generation"
    auto = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(work.model, dtype=work.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        work.model, padding_side="left" if generates else "right"
    )

    @torch.inference_mode()
    def run(rows: list[Any]) -> list[Any]:
        ids, outputs, size = encode(tokenizer, work, rows), {}, 64 if generates else 8
        order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
        for batch in (order[start : start + size] for start in range(0, len(order), size)):
            inputs = tokenizer.pad({"input_ids": [ids[row] for row in batch]}, return_tensors="pt")
            if generates:
                tokens = model.generate(**inputs, max_new_tokens=work.max_tokens, do_sample=False)
                answers = tokenizer.batch_decode(
                    tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
                )
            else:
                answers = model(**inputs, use_cache=False).logits.tolist()
            outputs.update(zip(batch, answers, strict=True))
        return [outputs[row] for row in range(len(ids))]

    yield run


@contextmanager
def sentence_transformers(work: Workload) -> Iterator[Run]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(work.model, device="cpu", model_kwargs={"dtype": work.dtype})
    yield lambda rows: model.encode(rows, batch_size=32).tolist()


@contextmanager
def onnxruntime_int8(work: Workload) -> Iterator[Run]:
    """The embedder as ONNX Runtime's dynamic quantisation left it, sorted by length, in batches of 32."""
    import numpy as np
    import onnxruntime
    import transformers
    from huggingface_hub import hf_hub_download

    session = onnxruntime.InferenceSession(hf_hub_download(*ONNX_INT8))
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)

    def run(rows: list[Any]) -> list[Any]:
        order, outputs = sorted(range(len(rows)), key=lambda row: len(rows[row])), {}
        for batch in (order[start : start + 32] for start in range(0, len(order), 32)):
            inputs = tokenizer([rows[row] for row in batch], padding=True, return_tensors="np")
            sums = (session.run(None, dict(inputs))[0] * inputs.attention_mask[..., None].astype("f")).sum(1)
            outputs.update(zip(batch, (sums / np.linalg.norm(sums, axis=1)[:, None]).tolist(), strict=True))
        return [outputs[row] for row in range(len(rows))]

    yield run


@contextmanager
def vllm(work: Workload) -> Iterator[Run]:
    """Compiled, with prefix caching, as it is by default."""
    from vllm import PoolingParams, SamplingParams

    llm = _load_vllm(work.kind, work.model, work.dtype)
    llm.reset_prefix_cache()
    if work.kind == "embedding":
        yield lambda rows: [result.outputs.embedding for result in llm.embed(rows, use_tqdm=False)]
    elif work.kind == "reward":

        def score(rows: list[Any]) -> list[Any]:
            prompts = [{"prompt_token_ids": ids} for ids in encode(llm.get_tokenizer(), work, rows)]
            results = llm.classify(
                prompts, pooling_params=PoolingParams(use_activation=False), use_tqdm=False
            )
            return [result.outputs.probs for result in results]

        yield score
    else:
        greedy = SamplingParams(temperature=0, max_tokens=work.max_tokens)
        yield lambda rows: [result.outputs[0].text for result in llm.chat(rows, greedy, use_tqdm=False)]


@functools.cache
def _load_vllm(kind: str, model: str, dtype: str) -> Any:
    from vllm import LLM

    limits = {} if kind == "embedding" else {"max_model_len": 2048, "max_num_seqs": 128}
    return LLM(model, dtype=dtype, runner="auto" if kind == "generation" else "pooling", **limits)


CONTENDERS = {
    "engine": engine,
    "engine-no-reproducible": lambda work: engine(work, reproducible=False),
    "service": service,
    "service-int8": lambda work: service(work, "--quantize", "int8"),
    "service-one-row-jobs": lambda work: service(work, one_row_jobs=True),
    "transformers": plain_transformers,
    "sentence-transformers": sentence_transformers,
    "onnxruntime-int8": onnxruntime_int8,
    "vllm": vllm,
}


def take_turn(name: str, work: Workload) -> dict[str, Any]:
    greetings: list[Any] = [f"Answer {word}." for word in ("yes", "no")]
    with CONTENDERS[name](work) as run:
        run(
            greetings
            if work.kind == "embedding"
            else [[{"role": "user", "content": text}] for text in greetings]
        )
        started = time.perf_counter()
        outputs = run(work.rows)
        return {"seconds": time.perf_counter() - started, "outputs": outputs}


def main(name: str, workload: str, report: str) -> None:
    work, draft = Workload(*json.loads(Path(workload).read_bytes())), Path(f"{report}.draft")
    for _ in sys.stdin:
        draft.write_text(json.dumps(take_turn(name, work), default=lambda vector: vector.tolist()))
        gc.collect()
        draft.replace(report)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs packed models as on a GPU, with none: tensors are on the meta device, and launches are only bound.

It needs a process of its own, with Triton's interpreter off. As a program, it prints each family's faults.
"""

import json
import traceback
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from batchyard.engine.adapters.lora import Lora, attach, put, twin
from batchyard.engine.backends import rehearsal
from batchyard.engine.backends.graphs import Graphs
from batchyard.engine.backends.packed_model import PackedModel
from batchyard.engine.backends.runner import Runner
from batchyard.engine.cache.cache import Cache
from batchyard.engine.cache.memory import Limits
from batchyard.engine.kernels.gpu import TritonKernels
from batchyard.engine.kernels.gpu.layers import gate
from batchyard.engine.kernels.interface import Gate
from batchyard.engine.kernels.low_rank import Term
from batchyard.engine.kernels.steady import Steady
from batchyard.engine.kernels.transfers import Download
from batchyard.engine.loading.loader import Loaded
from batchyard.engine.model_info import ModelInfo
from batchyard.engine.networks.families import family_of, is_causal
from batchyard.engine.networks.language_head import language_head
from batchyard.engine.requests import Request, Sampling
from batchyard.engine.sampling.rules import Rules
from batchyard.engine.sampling.sampler import Sampler
from batchyard.engine.scheduling.scheduler import Scheduler
from batchyard.engine.scheduling.sequences import Pending
from support.families import DECODERS, ENCODERS, MAX_LENGTH, UNLISTED, WRAPPERS
from support.models import _build_model, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

aten = torch.ops.aten
READS = (aten.item.default, aten.is_nonzero.default, aten._local_scalar_dense.default)
LIMITS = Limits(sequences=8, step_tokens=600)


class Driver:
    """Each architecture is a device of its own, since Triton keeps what it compiles by device."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


class Launch(NamedTuple):
    kernel: JITFunction
    arguments: dict[str, Any]


@contextmanager
def recorded_launches():
    """One launch for each time that Triton would have compiled."""
    launches, run = {}, JITFunction.run

    def record(kernel, *arguments, grid, warmup, **named):
        assert all(type(size) is int and size > 0 for size in grid), f"a grid of {grid}"
        assert all(x.is_meta for x in arguments if torch.is_tensor(x)), "a kernel is given a host tensor"
        _, specialization, options = kernel.device_caches[90][-1](*arguments, **named)
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        launches.setdefault((kernel.__name__, str(specialization), str(options)), Launch(kernel, given))

    triton.runtime.driver.set_active(Driver(90))
    JITFunction.run = record
    try:
        yield launches
    finally:
        JITFunction.run = run


class HostUse(Exception):
    """A step that waits for the host, or that a graph would replay with stale host data."""


class OnDevice(TorchDispatchMode):
    """An operation whose result depends on values, such as `nonzero`, fails on the meta device by itself."""

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        tensors = [x for x in tree_leaves((arguments, named)) if torch.is_tensor(x)]
        if operation in READS:
            raise HostUse("the host reads a value")
        if "index_put" in operation.__name__ and any(
            x.dtype == torch.bool for x in arguments[1] if x is not None
        ):
            raise HostUse("the host counts a mask")
        out = operation(*arguments, **named or {})
        moves = operation.overloadpacket in (aten._to_copy, aten.to, aten.copy_)
        if any(
            not x.is_meta and (x.dim() or moves) for x in tensors + tree_leaves(out) if torch.is_tensor(x)
        ):
            raise HostUse(f"{operation} has a host tensor")
        return out


class NoLiterals(torch.overrides.TorchFunctionMode):
    """On the meta device, their copy from the host never reaches the dispatcher."""

    def __torch_function__(self, function, types, arguments=(), named=None):
        if function in (torch.tensor, torch.Tensor.new_tensor, torch.as_tensor) and not torch.is_tensor(
            arguments[-1]
        ):
            raise HostUse("a tensor is made from host data")
        return function(*arguments, **named or {})


class Loading(TorchDispatchMode):
    """The host may read values while a model loads. Every test of one comes out true here."""

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        if operation in READS and arguments[0].is_meta:
            return True
        return operation(*arguments, **named or {})


class BatchSums(TorchDispatchMode):
    """Notes torch's sums of floats whose order CUDA chooses by the size of the batch."""

    NAMES = (
        "linear", "matmul", "einsum", "mm", "addmm", "bmm", "baddbmm", "sum", "mean", "var", "std", "norm",
        "linalg_vector_norm", "cumsum", "logsumexp", "index_add", "index_add_", "scatter_add", "scatter_add_",
    )  # fmt: skip

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        name, first = operation.overloadpacket.__name__, next(iter(arguments), None)
        # RoPE's angles are a product with one term.
        if (
            name in self.NAMES
            and torch.is_tensor(first)
            and first.is_floating_point()
            and first.shape[-1] > 1
        ):
            self.seen.add(name)
        return operation(*arguments, **named or {})


def watched(function):
    def call(*arguments):
        with NoLiterals(), OnDevice():
            return function(*arguments)

    return call


class DryRun:
    """A model on the meta device. What a graph would capture is watched, and so is the language head."""

    def __init__(self, model, kernels, dtype="bfloat16", steady=None, adapter=None):
        config, self._causal = model.config, is_causal(model.config)
        vocabulary = config.get_text_config().vocab_size
        length = min(getattr(config.get_text_config(), "max_position_embeddings", MAX_LENGTH), 8192)
        self._info = ModelInfo("generation", "", dtype, "packed", length, vocabulary)
        with Loading():
            adapters = {"tuned": Loaded(adapter, self._info)} if adapter else {}
            self._model = PackedModel.build(
                Loaded(model, self._info, adapters=adapters), family_of(config), kernels
            )
        self._model = self._model.steadied(steady) if steady else self._model
        self._model = replace(self._model, network=watched(self._model.network))
        if self._causal:
            head = language_head(model, kernels)
            self._head = watched(steady.around(head) if steady else head)
            self._runner = Runner(
                self._model, self._model.layout.allocate(1024, 16, self._model.device), LIMITS.sequences
            )
            self._runner.forward = watched(self._runner.forward)

    def warm_up(self):
        """As a worker does before it serves: the rehearsal, and steps in its graphs' buffers."""
        rows = rehearsal.make_rows(self._info)
        if not self._causal:
            rehearsal.run_whole(self._model, rows)
            return
        self._head(rehearsal.run_apart(self._model, rows).hidden)
        self._runner.graphs = Graphs(self._runner.forward, self._model, LIMITS, 512)
        self.run([[5] * 300] * 2, new_tokens=0)
        self._runner.graphs = None

    def run(self, rows, new_tokens=1):
        if not self._causal:
            rehearsal.run_whole(self._model, rows)
            return
        scheduler = Scheduler(Cache(self._model.layout, 1024, 16), *LIMITS, self._model.short_length)
        with mock.patch.object(rehearsal, "_DECODED", new_tokens):
            self._head(rehearsal.run_paged(self._runner, scheduler, rows).hidden)


def dry_run_of(model, reproducible, adapter=None):
    kernels = TritonKernels(reproducible)
    return DryRun(
        model,
        kernels,
        steady=Steady(kernels.linear, kernels.STEADY) if reproducible else None,
        adapter=adapter,
    )


def batch_sums_of(model, reproducible=True):
    with recorded_launches(), torch.inference_mode():
        dry = dry_run_of(model, reproducible)
        with BatchSums() as sums:
            dry.run([[7] * 3], new_tokens=0)
    return sorted(sums.seen)


def faults_of(model, reproducible=False, adapter=None):
    with recorded_launches() as launches, torch.inference_mode():
        try:
            dry = dry_run_of(model, reproducible, adapter)
            dry.warm_up()
            warm = set(launches)
            dry.run([[7] * 33])  # Triton specialises on 1 and on multiples of 16
            dry.run([[token] * 17 for token in range(5, 8)])
        except Exception as error:
            place = "".join(traceback.format_tb(error.__traceback__)[-8:])
            return [f"{type(error).__name__}: {error}\n{place}"]
    assert warm
    return [f"{name} compiles again for {how}" for name, how, _ in set(launches) - warm]


def faults_of_sampling():
    """Of a draw with every kind of setting. Reading a meta tensor fails, outside the kernels too."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    info = ModelInfo("generation", "", "bfloat16", "packed", MAX_LENGTH, len(tokenizer))
    gpu = TritonKernels()
    kernels = SimpleNamespace(adjust=watched(gpu.adjust), choose=watched(gpu.choose))
    sampler = Sampler(kernels, tokenizer, info, Rules(not_first=(5,)))
    settings = [
        {"repetition_penalty": 1.2, "frequency_penalty": 1, "logit_bias": ((9, 1.0),), "model_rules": True},
        {"top_k": 5, "logprobs": 2, "stop": ("a",)},
        *[{"grammar": "start: /[a-z]+/"}] * bool(find_spec("llguidance")),
    ]
    requests = [Request((7, 8), Sampling(5, **each)) for each in settings]
    sequences = [sampler.start(Pending(request, False, print))[0] for request in requests]
    sequences[0].penalties.count(9)
    logits = torch.empty(len(sequences), len(tokenizer), dtype=torch.bfloat16, device="meta")
    with recorded_launches(), mock.patch.object(Download, "__init__", lambda *_: None):
        try:
            sampler.draw(logits, sequences)
        except Exception:
            return [traceback.format_exc()]
    return []


def small_model(family):
    model = _build_model(family, "embedding" if family in ENCODERS else "generation", {})
    return model.to("meta", torch.bfloat16).eval().requires_grad_(False)


def faults_with_an_adapter():
    """It has terms with DoRA's scales, and an embedding, a norm and a linear layer of its own."""
    adapter = twin(model := small_model("llama"))
    body, layer = adapter.model, adapter.model.layers[1]
    for linear in (layer.self_attn.v_proj, layer.mlp.up_proj):
        weight = linear.weight.data
        attach(linear, Lora(Term(weight[:4], weight[:, :4]), weight[:, 0].float(), weight[:, 0].float()))
    for module in (body.embed_tokens, body.norm, layer.mlp.down_proj):
        put(module, "weight", module.weight.data.clone())
    return faults_of(model, adapter=adapter)


def _with_mistake(mistake):
    def hook(_, inputs):
        if len(hidden := inputs[0][0]) > 1:  # not while it loads
            mistake(hidden)

    model = small_model("gpt2")
    model.transformer.h[1].register_forward_pre_hook(hook)
    return model


MISTAKES = {
    "item": lambda x: bool(x.isnan().any()),
    "nonzero": lambda x: x[x > 0],
    "mask": lambda x: x.index_put_((x[:, 0] > 0,), x[0]),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.arange(3).to(x.device),
    "literal": lambda x: torch.tensor([1.0], device=x.device),
    "constant": lambda x: gate(x.new_empty(1, 2 * len(x)), Gate("silu")),
    "alignment": lambda x: gate(x.flatten()[int(len(x) == 32) :][:32].view(1, 32), Gate("silu")),
}

if __name__ == "__main__":
    packed = DECODERS | WRAPPERS | UNLISTED | ENCODERS
    faults = {family: faults_of(small_model(family)) for family in packed}
    faults["reproducible"] = faults_of(small_model("gemma4_experts"), reproducible=True)
    faults["batch sums"] = {family: batch_sums_of(small_model(family)) for family in packed}
    faults["usual sums"] = batch_sums_of(small_model("gemma4_experts"), reproducible=False)
    faults["adapters"] = faults_with_an_adapter()
    faults["sampling"] = faults_of_sampling()
    print(
        json.dumps(faults | {name: faults_of(_with_mistake(mistake)) for name, mistake in MISTAKES.items()})
    )

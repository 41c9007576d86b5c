"""The engine: requests go in at any time, and each step returns those that have finished."""

import gc
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

import torch

from .backends import build_stepper
from .kernels import choose_kernels, choose_steady, reproducing_is_cheap
from .kernels.interface import Kernels
from .loading.devices import claim_device, settle_memory
from .loading.loader import Loaded, load, needs_packing
from .loading.tokenizer_files import saved_files
from .model_info import EngineOptions, ModelError, ModelInfo
from .networks.steps import Obstacle
from .parallel.ranks import Ranks
from .pictures import Picture
from .requests import Failed, Request, Result, Stats
from .scheduling.admission import refusal
from .scheduling.regrowth import Regrowth
from .scheduling.sequences import Pending

log = logging.getLogger(__name__)

_LEAST_TEMPERATURE = 1e-6  # below this, dividing by it overflows, and the draw is greedy anyway


class Engine:
    """One model on one device, or split over several. Use it from one thread."""

    def __init__(self, loaded: Loaded, options: EngineOptions, kernels: Kernels | None = None) -> None:
        device, dtype = loaded.model.device, getattr(torch, loaded.info.dtype)
        reproducible = options.reproducible
        if reproducible is None:
            reproducible = (
                not kernels and loaded.info.backend == "packed" and reproducing_is_cheap(device, dtype)
            )
        if loaded.ranks:
            loaded.ranks.in_order = reproducible
        kernels = kernels or choose_kernels(device, dtype, reproducible, loaded.info.quantize)
        steady = choose_steady(device, dtype) if reproducible else None
        self.tokenizer = loaded.tokenizer
        self.tokenizers = {name: own.tokenizer for name, own in loaded.models.items()}  # by `Request.adapter`
        self._processor_files = {name: own.sight.files for name, own in loaded.models.items()}
        # transformers passes token types only where the tokenizer makes them.
        typed = self.tokenizer is None or "token_type_ids" in self.tokenizer.model_input_names
        self._token_types = getattr(loaded.model.config, "type_vocab_size", 0) if typed else 0
        with torch.inference_mode():
            self._stepper, self._samplers, self._infos = build_stepper(loaded, options, kernels, steady)
        self.info = self._infos[None]
        self.adapters: Mapping[str, ModelInfo] = {name: self._infos[name] for name in loaded.adapters}
        settle_memory()
        self._by_key: dict[int, Pending] = {}
        self._by_request: dict[Request, Pending] = {}
        self._finished: dict[int, Result] = {}
        self._pictures: WeakValueDictionary[str, Picture] = WeakValueDictionary()
        self._regrowth = Regrowth()
        self._steps = self._prompt_tokens = self._cached_tokens = 0

    @classmethod
    def load(
        cls, options: EngineOptions, kernels: Kernels | None = None, ranks: Ranks | None = None
    ) -> "Engine":
        if options.tensor_parallel > 1 and not ranks:  # every rank builds an engine, and this one steps them
            ranks = Ranks.start(options.tensor_parallel, claim_device(options.device))
            return ranks.everywhere(cls.load, options, kernels, ranks)
        try:
            return cls(load(options, ranks), options, kernels)
        except Obstacle as obstacle:
            if needs_packing(options):
                raise ModelError(f"{options.model} cannot use the packed back end: {obstacle}") from obstacle
            log.warning("%s runs on the padded back end: %s", options.model, str(obstacle))
        gc.collect()  # the first attempt's weights
        return cls.load(replace(options, backend="padded"), kernels)

    @property
    def pending(self) -> int:
        """Requests that `step` has yet to return."""
        return len(self._by_key) + len(self._finished)

    def add(self, key: int, request: Request, urgent: bool = False) -> None:
        """Queue a request. One that must give the same answer as another in the engine is computed once."""
        assert key not in self._by_key and key not in self._finished, "keys are unique"
        request = self._canonical(request)
        if failed := self._refusal(request):
            self._finished[key] = failed
            return
        fresh = Pending(request, urgent, self._deliver)
        pending = self._by_key[key] = fresh if urgent else self._by_request.setdefault(request, fresh)
        pending.keys.append(key)
        if pending is fresh:
            self._stepper.add(pending)

    def abort(self, key: int) -> None:
        """Drop a request. It is harmless if that has already been returned."""
        self._finished.pop(key, None)
        if pending := self._by_key.pop(key, None):
            pending.keys.remove(key)
            if not pending.keys:
                pending.closed = True
                self._forget(pending)

    @torch.inference_mode()
    def step(self) -> list[tuple[int, Result]]:
        if self._by_key:
            self._steps += 1
            try:
                self._stepper.step()
            except torch.OutOfMemoryError:
                if not self._stepper.shrink():
                    raise
                self._regrowth.ran_out()
                log.warning("out of memory: going on with smaller steps, for a while")
            if self._regrowth.take_turn():
                self._stepper.grow()
        finished, self._finished = self._finished, {}
        return list(finished.items())

    def run(self, requests: Iterable[Request]) -> list[Result]:
        """Every request's result, in the order given. The engine must be idle."""
        assert not self.pending, "run is for an idle engine"
        # In this order, requests with a common prefix run side by side. They are queued as room appears.
        queue = sorted(
            enumerate(requests),
            key=lambda pair: ([each.digest for each in pair[1].images], pair[1].token_ids),
        )[::-1]
        results: dict[int, Result] = {}
        room = 2 * self._stepper.occupancy().capacity
        while queue or self.pending:
            while queue and self.pending < room:
                self.add(*queue.pop())
            results.update(self.step())
        return [results[key] for key in range(len(results))]

    def stats(self) -> Stats:
        generated = sum(sampler.generated_tokens for sampler in set(self._samplers.values()))
        totals = (self._steps, self._prompt_tokens, self._cached_tokens, generated)
        return Stats(*totals, *self._stepper.occupancy())

    def tokenizer_files(self, adapter: str | None = None) -> dict[str, bytes]:
        return {**saved_files(self.tokenizers[adapter]), **self._processor_files[adapter]}

    def _refusal(self, request: Request) -> Failed | None:
        if request.adapter not in self._infos:
            return Failed("invalid_request", f"there is no adapter {request.adapter}")
        return refusal(request, self._infos[request.adapter], self._token_types)

    def _canonical(self, request: Request) -> Request:
        """Without what cannot change the answer, so that requests with equal answers are equal."""
        sampling = request.sampling
        if (
            sampling
            and 0 <= sampling.temperature < _LEAST_TEMPERATURE
            and (sampling.seed or sampling.temperature)
        ):
            request = replace(request, sampling=replace(sampling, temperature=0.0, seed=0))
        if request.token_type_ids and not self._token_types:
            request = replace(request, token_type_ids=None)
        if request.images:  # rows that share an image hold one copy of it
            images = tuple(self._pictures.setdefault(each.digest, each) for each in request.images)
            request = replace(request, images=images)
        return request

    def _deliver(self, pending: Pending, result: Result) -> None:
        self._forget(pending)
        self._regrowth.finished_row()
        length = len(pending.request.token_ids)
        for index, key in enumerate(pending.keys):
            if not isinstance(result, Failed):
                if index == 1:  # for this caller and the rest, the first has computed the whole prompt
                    result = replace(result, cached_tokens=length)
                self._prompt_tokens += length
                self._cached_tokens += result.cached_tokens
            del self._by_key[key]
            self._finished[key] = result

    def _forget(self, pending: Pending) -> None:
        if not pending.urgent:
            del self._by_request[pending.request]

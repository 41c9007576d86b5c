"""Runs rows through the engine in several ways, and holds its answers against an outside reference."""

import gc
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import torch

from ..adapters.settings import ADAPTER_FILE
from ..engine import Engine
from ..loading.files import ModelFiles
from ..loading.transformer import explained, read_transformer
from ..model_info import Dtype, EngineOptions, ModelError, ModelInfo
from ..requests import Failed, Generated, Pooled, Request, Result
from .checks import Check, Outcome, quantizing_costs, same_answers, same_ids
from .multiplied import multiplied_out, unrounded
from .reference import Expected, load_reference
from .rows import LONGEST_WINDOW, NEW_TOKENS, Row, built_in, windows_of
from .translating import Translate, Translator, plain_translator

__all__ = ["Check", "Report", "Row", "Translate", "verify"]

_STEP_TOKENS, _SEQUENCES = 256, 32  # unless the operator says: small, so that a row takes several steps
_RIVALS = 20  # tokens whose logprobs are compared, beside the chosen one


@dataclass(frozen=True, slots=True)
class Report:
    checks: list[Check]
    reach: str  # what the rows made the engine do

    @property
    def passed(self) -> bool:
        return all(check.verdict != "FAULT" for check in self.checks)


@dataclass(frozen=True, slots=True)
class _Trial:
    info: ModelInfo
    rows: list[Row]
    requests: list[Request]
    results: dict[str, list[Result]]  # by the way in which the rows were run
    reach: str
    source: EngineOptions  # for the reference


def verify(options: EngineOptions, rows: Sequence[Row] = (), translator: Translator | None = None) -> Report:
    """`rows` run beside the built-in ones. `translator` gives the service's way from a row to a request.

    A quantised model is checked with its own weights first, so that a fault cannot pass for rounding.
    Each adapter is checked in turn, among rows of the others.
    """
    translator = translator or plain_translator
    exact, reports = unrounded(options), []
    for adapter in (None, *dict(options.lora)):
        own = _verify(exact, rows, translator, adapter)
        costs = [] if exact == options else _verify(options, rows, translator, adapter, rounds=True).checks
        named = [replace(c, name=f"{adapter}: {c.name}") if adapter else c for c in own.checks + costs]
        reports.append(replace(own, checks=named))
    return replace(reports[0], checks=[check for report in reports for check in report.checks])


def _verify(
    options: EngineOptions,
    rows: Sequence[Row],
    translator: Translator,
    adapter: str | None,
    rounds: bool = False,
) -> Report:
    gc.collect()  # an earlier engine, or its reference
    trial = _run_engine(options, rows, translator, adapter)
    names = [f"row {number + 1}" for number in range(len(rows))]
    names += [f"built-in row {number + 1}" for number in range(len(trial.rows) - len(rows))]
    runs: list[tuple[str, int, Generated | Pooled]] = []
    for way, results in trial.results.items():
        for index, result in enumerate(results):
            if not isinstance(result, Failed):
                runs.append((f"{names[index]} {way}", index, result))
            elif result.code == "not_finite":
                return Report(
                    [Check("finite results", f"not for {names[index]} {way}", "FAULT")], trial.reach
                )
            else:
                raise ModelError(f"{names[index]} cannot be verified: {result.message}")

    asked = [(index, r.choices[0].token_ids if isinstance(r, Generated) else ()) for _, index, r in runs]
    with multiplied_out(trial.source) as plain:
        exact = _run_reference(plain, trial, "float32", asked)
        dtype = trial.info.dtype
        rounded = exact if dtype == "float32" else _run_reference(plain, trial, dtype, asked)
    outcomes = [
        Outcome(place, result, *two) for (place, _, result), *two in zip(runs, exact, rounded, strict=True)
    ]

    if rounds:
        return Report(quantizing_costs(trial.info.kind, outcomes), trial.reach)
    ids, own = [request.token_ids for request in trial.requests], len(rows)
    checks = [same_ids("same input ids", ids[:own], outcomes[:own])] if rows else []
    checks.append(same_ids("same input ids" + ", built-in" * bool(rows), ids[own:], outcomes[own : len(ids)]))
    return Report(checks + same_answers(trial.info.kind, outcomes), trial.reach)


def _run_engine(
    options: EngineOptions, own: Sequence[Row], translator: Translator, adapter: str | None
) -> _Trial:
    step = options.max_step_tokens or _STEP_TOKENS
    engine = Engine.load(
        replace(options, max_step_tokens=step, max_sequences=options.max_sequences or _SEQUENCES)
    )
    info, translate = engine.adapters[adapter] if adapter else engine.info, translator(engine, adapter)
    windows = windows_of(read_transformer(ModelFiles(options), info.kind, options).config)
    windows = [window for window in windows if window < info.max_length]
    farthest = max(length for length in (_STEP_TOKENS, step, *windows) if length <= LONGEST_WINDOW)
    rows = list(own) + built_in(
        info,
        farthest + max(farthest // 4, 128),
        lambda text: len(engine.tokenizers[adapter].encode(text, add_special_tokens=False, verbose=False)),
        lambda row: len(translate(row).token_ids),
        _shows_images(info, str(engine.tokenizers[adapter].chat_template)),
    )
    requests = [replace(_greedy(translate(row)), adapter=adapter) for row in rows]
    others = [name for name in (None, *engine.adapters) if name != adapter]
    company = [replace(one, adapter=name) for one, name in zip(requests, cycle(others), strict=False)]
    results = {
        "in a batch": engine.run(requests + company)[: len(requests)],
        "repeated": engine.run(requests),
    }
    shared = engine.stats().cached_tokens
    results["alone"] = [engine.run([replace(one, scope=f"alone {at}")])[0] for at, one in enumerate(requests)]

    longest = max(len(request.token_ids) for request in requests)
    reach = f"The longest row had {longest:,} tokens, and a step {step:,}; {shared:,} came from the cache."
    for window in windows:
        reach += f" The window of {window:,} tokens was {'' if longest > window else 'not '}reached."
    if info.image_token_id is not None:
        pictured = sum(bool(request.images) for request in requests)
        reach += f" {pictured} rows had images." if pictured else " No row had an image."
    return _Trial(info, rows, requests, results, reach, _source(options, adapter))


def _source(options: EngineOptions, adapter: str | None) -> EngineOptions:
    files = ModelFiles(options)
    base = files.base or files
    own = ModelFiles(EngineOptions(dict(options.lora)[adapter]), base) if adapter else files
    folder = own.find_own(ADAPTER_FILE)
    lora = ((adapter or "", str(folder.parent)),) if folder else ()
    return replace(options, model=base.name, revision=base.commit, lora=lora)


def _shows_images(info: ModelInfo, template: str) -> bool:
    """The operator's chat template may be for text alone."""
    return bool(info.image_placeholder and (info.image_placeholder in template or "image_token" in template))


def _run_reference(
    options: EngineOptions, trial: _Trial, dtype: Dtype, asked: Sequence[tuple[int, tuple[int, ...]]]
) -> list[Expected]:
    """`asked` has a row's index and the engine's answer to it."""
    gc.collect()  # the device may not hold two models
    torch.cuda.empty_cache()
    with explained(ModelFiles(options)), warnings.catch_warnings(action="ignore"), torch.no_grad():
        reference = load_reference(options, trial.info.kind, dtype, trial.info.image_token_id is not None)
        expected = {(at, answer): reference.expect(trial.rows[at], answer) for at, answer in set(asked)}
    return [expected[question] for question in asked]


def _greedy(request: Request) -> Request:
    if not request.sampling:
        return request
    length = min(NEW_TOKENS, request.sampling.max_tokens)
    sampling = replace(request.sampling, max_tokens=length, temperature=0, logprobs=_RIVALS, stop=())
    return replace(request, sampling=sampling)

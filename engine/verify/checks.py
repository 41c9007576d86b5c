"""Judges the engine by the reference in float32, and by how far rounding takes the reference itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..model_info import Kind
from ..requests import Choice, Generated, Pooled
from .reference import Expected

Verdict = Literal["ok", "near-tie", "cost", "FAULT"]

# What the order of sums explains in float32; for a vector, relative to its length. Published checkpoints of
# up to 135M parameters come within a fifteenth of these.
FLOAT32_LIMITS: dict[Kind, float] = {"generation": 5e-4, "reward": 5e-4, "embedding": 5e-5}
# In half precision: how many times further from float32 than the reference the engine may be.
MEAN_FACTOR, WORST_FACTOR = 2, 3

_NOUNS: dict[Kind, str] = {"generation": "logprob", "reward": "score", "embedding": "vector"}


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    value: str
    verdict: Verdict


@dataclass(frozen=True, slots=True)
class Outcome:
    """One row, run one way."""

    place: str
    result: Generated | Pooled
    exact: Expected
    rounded: Expected  # by the reference in the engine's number type


def same_ids(name: str, ours: Sequence[tuple[int, ...]], outcomes: Sequence[Outcome]) -> Check:
    same = sum(ids == outcome.exact.token_ids for ids, outcome in zip(ours, outcomes, strict=True))
    return Check(name, f"{same} of {len(ours)} rows", "ok" if same == len(ours) else "FAULT")


def same_answers(kind: Kind, outcomes: Sequence[Outcome]) -> list[Check]:
    gaps, noise = np.array([_gaps(kind, outcome) for outcome in outcomes]).T
    mean_limit = FLOAT32_LIMITS[kind] + MEAN_FACTOR * _root_mean_square(noise)
    worst_limit = FLOAT32_LIMITS[kind] + WORST_FACTOR * float(noise.max())
    worst = int(gaps.argmax())  # which, unlike max, finds a NaN
    checks = [
        _within(f"mean {_NOUNS[kind]} gap", _root_mean_square(gaps), mean_limit),
        _within(f"largest {_NOUNS[kind]} gap", gaps[worst], worst_limit, f", {outcomes[worst].place}"),
    ]
    if kind != "generation":
        return checks
    leads = np.array([lead for outcome in outcomes for lead in outcome.exact.leads])
    # Each of two logprobs may be off by the limit.
    tie: Verdict = "ok" if not leads.any() else "near-tie" if leads.max() <= 2 * worst_limit else "FAULT"
    ended = sum(_ends_rightly(_choice(outcome), outcome.exact) for outcome in outcomes)
    return [
        Check("same next token", f"{(leads == 0).sum()} of {len(leads)}", tie),
        Check(
            "same ending", f"{ended} of {len(outcomes)} answers", "ok" if ended == len(outcomes) else "FAULT"
        ),
        *checks,
    ]


def quantizing_costs(kind: Kind, outcomes: Sequence[Outcome]) -> list[Check]:
    """How far rounded weights take the answers from the exact reference. No limit suits every use."""
    gaps = np.array([_gaps(kind, outcome)[0] for outcome in outcomes])
    worst, noun = int(gaps.argmax()), _NOUNS[kind]
    costs = {
        f"mean {noun} gap": f"{_root_mean_square(gaps):.1e}",
        f"largest {noun} gap": f"{gaps[worst]:.1e}, {outcomes[worst].place}",
    }
    if kind == "generation":
        leads = np.array([lead for outcome in outcomes for lead in outcome.exact.leads])
        costs = {"same next token": f"{(leads == 0).sum()} of {len(leads)}"} | costs
    verdict: Verdict = "cost" if np.isfinite(gaps).all() else "FAULT"
    return [Check(f"{name}, quantised", value, verdict) for name, value in costs.items()]


def _gaps(kind: Kind, outcome: Outcome) -> tuple[float, float]:
    """How far the engine, and the rounded reference, are from the exact one."""
    exact, rounded = outcome.exact.values, outcome.rounded.values
    if isinstance(outcome.result, Pooled):
        ours = outcome.result.values
    else:
        choice = _choice(outcome)
        entries = [
            (position, token, logprob)
            for position, chosen, entry in zip(
                range(len(exact)), choice.token_ids, choice.logprobs or (), strict=False
            )
            for token, logprob in {chosen: entry.logprob, **dict(entry.top)}.items()
        ]
        positions, tokens, logprobs = zip(*entries, strict=True)
        ours, exact, rounded = np.array(logprobs), exact[positions, tokens], rounded[positions, tokens]
    scale = (_root_mean_square(exact) or 1) if kind == "embedding" else 1
    gap = _root_mean_square(ours - exact) if ours.shape == exact.shape else np.inf
    return gap / scale, _root_mean_square(rounded - exact) / scale


def _choice(outcome: Outcome) -> Choice:
    assert isinstance(outcome.result, Generated)
    return outcome.result.choices[0]


def _ends_rightly(choice: Choice, expected: Expected) -> bool:
    *body, last = choice.token_ids
    return expected.ends.isdisjoint(body) and (last in expected.ends) == (choice.finish_reason == "stop")


def _within(name: str, gap: float, limit: float, place: str = "") -> Check:
    return Check(name, f"{gap:.1e} (limit {limit:.1e}){place}", "ok" if gap <= limit < np.inf else "FAULT")


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))

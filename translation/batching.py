"""Lets code that is written for one text share the tokenizer's calls with many others.

A function that needs ids is a generator: it yields the texts that it wants, and is sent their ids. Its
callers write `yield from`. `each` runs many side by side and merges what they want, and `run` supplies it.
"""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

_BATCH_CHARACTERS = 2**16
_CHARACTERS_PER_TASK = 64  # what waiting costs in itself, so that empty texts fill a batch too

Outcome = TypeVar("Outcome")
Wanted = tuple[list[str], int]  # the texts, and how many characters are held in memory while they wait
Tokenizing = Generator[Wanted, list[list[int]], Outcome]


def run(task: Tokenizing[Outcome], tokenize: Callable[[list[str]], list[list[int]]]) -> Outcome:
    try:
        texts, _ = next(task)
        while True:
            texts, _ = task.send(tokenize(texts))
    except StopIteration as end:
        outcome: Outcome = end.value
        return outcome


def each(tasks: Iterable[Tokenizing[Outcome]]) -> Tokenizing[list[Outcome]]:
    """Their outcomes, in order. A task is begun only when a batch has room for it."""
    outcomes: dict[int, Outcome] = {}
    fresh = ((place, task, None) for place, task in enumerate(tasks))
    answered: list[tuple[int, Tokenizing[Outcome], list[list[int]]]] = []
    while True:
        texts: list[str] = []
        waiting, held = [], 0
        while turn := answered.pop() if answered else held < _BATCH_CHARACTERS and next(fresh, None):
            place, task, ids = turn
            try:
                wanted, characters = next(task) if ids is None else task.send(ids)
            except StopIteration as end:
                outcomes[place] = end.value
                continue
            waiting.append((place, task, len(texts), len(wanted)))
            texts += wanted
            held += characters + _CHARACTERS_PER_TASK
        if not waiting:
            return [outcomes[place] for place in range(len(outcomes))]
        given = yield texts, held
        answered = [
            (place, task, given[start : start + count]) for place, task, start, count in waiting[::-1]
        ]

"""The names under which the user's columns and ours share a table."""

from collections.abc import Collection, Sequence
from itertools import count, takewhile

_BEFORE_ERROR = ("index", "custom_id", "choice")
_AFTER_ERROR = ("embedding", "score", "chosen_score")


def side_by_side(theirs: Sequence[str], ours: Sequence[tuple[str, bool]], *, numbered: bool) -> list[str]:
    """Each of `ours` comes with whether it gives way, as `output.NAME`. Otherwise theirs is `input.NAME`.

    Where that is taken too, a number follows it, or else the prefix is repeated.
    """
    taken = {*theirs, *(name for name, _ in ours)}
    firm = {name for name, gives_way in ours if not gives_way}

    def renamed(name: str, prefix: str) -> str:
        names = (
            f"{prefix}{name}_{times}" if numbered and times > 1 else prefix * times + name
            for times in count(1)
        )
        taken.add(free := next(each for each in names if each not in taken))
        return free

    header = [renamed(name, "input.") if name in firm else name for name in theirs]
    held = {*header, *firm}
    for name, gives_way in ours:
        header.append(renamed(name, "output.") if gives_way and name in held else name)
        held.add(header[-1])
    return header


def superseded(theirs: Sequence[str], ours: Collection[str]) -> set[str]:
    """Of an input that an earlier job wrote, the columns that told how it went, and that ours replace."""
    if "error" not in theirs:
        return set()
    place = theirs.index("error")
    if "finish_reason" not in theirs and {*theirs[place + 1 : place + 2]}.isdisjoint(_AFTER_ERROR):
        return set()
    before = {*takewhile(_BEFORE_ERROR.__contains__, reversed(theirs[:place]))}
    if "index" in ours and "index" not in before:
        return set()
    return {*before - {"custom_id"}, "error", "finish_reason"} & {*theirs} & {*ours}

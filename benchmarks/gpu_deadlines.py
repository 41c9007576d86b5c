"""Runs the parts of `gpu.py` in turn, and stops them when its time is up."""

import logging
import multiprocessing
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple


class Part(NamedTuple):
    kind: Literal["engine", "tests", "peer"]
    names: list[str]
    seconds: int  # an estimate for an H100 on which nothing is compiled yet


def follow(
    plan: list[Part],
    deadline: float,
    run: Callable[[Part], None],
    clock: Callable[[], float] = time.monotonic,
) -> tuple[list[Part], list[Part]]:
    """The parts that failed, and those that had no time. One starts if half of its estimate is left."""
    failed, left = [], []
    for part in plan:
        try:
            if deadline - clock() < part.seconds / 2:
                raise TimeoutError
            run(part)
        except (TimeoutError, subprocess.TimeoutExpired):
            left.append(part)
        except Exception:  # the others still get their turn
            traceback.print_exc()
            failed.append(part)
    return failed, left


def apart(deadline: float, results: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
    """From another process, as they come, so that running out of time loses only the last."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(theirs, results, *arguments))
    process.start()
    theirs.close()
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            if (result := ours.recv()) is None:
                return
            yield result
        raise TimeoutError
    except EOFError:
        raise RuntimeError("its process failed; see above") from None
    finally:
        process.kill()  # a peer's threads may never end
        process.join()


def _send(pipe: Connection, results: Callable[..., Iterator[Any]], *arguments: Any) -> None:
    logging.basicConfig(format="    %(message)s")
    logging.getLogger("batchyard").setLevel(logging.INFO)  # the cache's size, and the blocks that are chosen
    try:
        for result in results(*arguments):
            pipe.send(result)
        pipe.send(None)
    except Exception:
        traceback.print_exc()
        pipe.close()

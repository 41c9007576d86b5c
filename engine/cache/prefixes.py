"""Names for the prefixes of a prompt that end with a full page. Equal names mean equal cached values."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence

from ..pictures import Run

Names = list[bytes]


def name_prefixes(context: object, tokens: Sequence[int], page_size: int, runs: Sequence[Run] = ()) -> Names:
    """`context` is all else that changes what the layers remember, or who may share it.

    An image counts from the page where it starts, so the text before it is still shared.
    """
    images: dict[int, list[str]] = {}
    for run in runs:
        images.setdefault(run.start // page_size, []).append(run.picture.digest)
    digest = hashlib.blake2b(hashlib.blake2b(ascii(context).encode()).digest(), digest_size=16)
    numbers, names = memoryview(array("i", tokens)), list[bytes]()
    for end in range(page_size, len(tokens) + 1, page_size):
        digest.update(numbers[end - page_size : end])
        if images and len(names) in images:  # after a number that is no token's
            digest.update(b"\xff" * numbers.itemsize + ascii(images[len(names)]).encode())
        names.append(digest.digest())
    return names


def common_pages(ours: Names, theirs: Names) -> int:
    return bisect_left(range(min(len(ours), len(theirs))), True, key=lambda page: ours[page] != theirs[page])

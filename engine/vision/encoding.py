"""Turns pictures into the features that fill their tokens, in batches, and keeps the latest."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import Kernels
from ..kernels.transfers import to_device, upload
from ..networks.families import TEXT_MODELS
from ..pictures import Picture
from .plain import accepted, joined, on_device
from .swaps import swap_tower
from .towers import TOWERS, Piece, Tower

Encode = Callable[[Sequence[Picture]], list[Tensor]]  # each as [depths, image tokens, width]

KEPT_BYTES = 256 * 2**20  # beside what the present step reads
_BATCH_PATCHES = {"cpu": 2048, "cuda": 16384}  # or one piece, however large


class Batched:
    """A listed family's tower. To be reproducible, a picture's batches hold no other's pieces."""

    def __init__(self, body: Any, tower: Tower, kernels: Kernels, reproducible: bool, borrowed: bool) -> None:
        self._tower, self._apart = tower, reproducible
        self._parts = [getattr(body, name) for name in tower.parts]
        self._device = self._parts[0].device
        swap_tower(self._parts, kernels, borrowed)

    def __call__(self, pictures: Sequence[Picture]) -> list[Tensor]:
        groups: dict[Hashable, list[Picture]] = defaultdict(list)
        pieces = {picture: self._tower.cut(picture.arrays, self._parts[0].config) for picture in pictures}
        for picture, own in pieces.items():
            groups[picture if self._apart else self._tower.stacks and own[0].pixels.shape].append(picture)
        found: dict[Picture, Tensor] = {}
        for group in groups.values():
            batches = self._batches([piece for picture in group for piece in pieces[picture]])
            features = torch.cat([self._run(batch, group[0]) for batch in batches], 1)
            found.update(zip(group, features.split([picture.tokens for picture in group], 1), strict=True))
        return [found[picture].clone() for picture in pictures]  # a view would hold on to its neighbours

    def _batches(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        batch: list[Piece] = []
        for piece in pieces:
            if batch and sum(each.patches for each in (*batch, piece)) > _BATCH_PATCHES[self._device.type]:
                yield batch
                batch = []
            batch.append(piece)
        yield batch

    def _run(self, batch: list[Piece], like: Picture) -> Tensor:
        pixels = to_device(torch.from_numpy(np.concatenate([piece.pixels for piece in batch])), self._device)
        if like.levels is not None:
            levels = upload(like.levels, np.float32, self._device)
            pixels = levels.index_select(0, pixels.flatten().int()).view(pixels.shape)
        places = [piece.places for piece in batch if piece.places is not None]
        where = upload(np.concatenate(places), np.int64, self._device) if places else None
        return self._tower.run(*self._parts, pixels, where)


class OneByOne:
    """Any other family's tower, as transformers runs it."""

    def __init__(self, body: Any) -> None:
        self._body = body

    def __call__(self, pictures: Sequence[Picture]) -> list[Tensor]:
        return [self._encode(picture) for picture in pictures]

    def _encode(self, picture: Picture) -> Tensor:
        function, given = self._body.get_image_features, on_device(joined([picture], 0), self._body)
        out = function(**accepted(function, given), return_dict=True)
        depths = [out.pooler_output, *(out.get("deepstack_features") or ())]
        flat = [torch.cat([part.reshape(-1, part.shape[-1]) for part in depth]) for depth in depths]
        return torch.stack(flat).view(len(flat), picture.tokens, -1)


def encoders_of(
    models: Mapping[str | None, Any], kernels: Kernels, reproducible: bool
) -> dict[str | None, Encode]:
    """By the adapter's name. One that changes only the text's layers shares the base's tower and features."""
    base, tower = models[None].base_model, TOWERS.get(models[None].config.model_type)
    bodies = {name: model.base_model for name, model in models.items()}
    own = {name: body for name, body in bodies.items() if body is base or _seeing(body) != _seeing(base)}
    made: dict[str | None, Encode] = {
        name: Batched(body, tower, kernels, reproducible, body is not base) if tower else OneByOne(body)
        for name, body in own.items()
    }
    return {name: made.get(name, made[None]) for name in models}


def _seeing(body: Any) -> list[int]:
    """Which tensors and low-rank terms it has beside its text model."""
    parts = [part for name, part in body.named_children() if name not in TEXT_MODELS]
    terms = [vars(module).get("lora") for part in parts for module in part.modules()]
    tensors = [tensor for part in parts for tensor in (*part.parameters(), *part.buffers())]
    return list(map(id, [*terms, *tensors]))


class Features:
    """What was read last is dropped last. A row that needs a dropped picture has it encoded again."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[Encode, str], Tensor] = OrderedDict()
        self._bytes = 0

    def of(self, wanted: Sequence[tuple[Encode, Picture]]) -> list[Tensor]:
        pictures = {(encode, picture.digest): picture for encode, picture in wanted}
        missing: dict[Encode, list[Picture]] = defaultdict(list)
        for key, picture in pictures.items():
            if key in self._kept:
                self._kept.move_to_end(key)
            else:
                missing[key[0]].append(picture)
        while self._bytes > KEPT_BYTES and next(iter(self._kept)) not in pictures:
            self._bytes -= self._kept.popitem(last=False)[1].nbytes
        for encode, own in missing.items():
            for picture, features in zip(own, encode(own), strict=True):
                self._kept[encode, picture.digest] = features
                self._bytes += features.nbytes
        return [self._kept[encode, picture.digest] for encode, picture in wanted]

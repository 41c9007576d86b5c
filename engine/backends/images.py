"""Whether a packed model takes images. An unlisted family has to match its plain forward pass first."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..cache.cache import Cache
from ..kernels.checked import describe
from ..kernels.interface import Kernels
from ..loading.loader import Loaded, needs_packing
from ..model_info import EngineOptions, ModelInfo
from ..networks.heads import Head
from ..networks.steps import Obstacle
from ..requests import Request, Sampling
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequences import Pending, Sequence
from ..vision.plain import image_inputs
from ..vision.towers import TOWERS
from ..vision.viewer import Viewer
from . import rehearsal
from .packed_model import PackedModel
from .runner import Runner

log = logging.getLogger(__name__)

_COMPARED = 16  # of the row's last tokens: some of the image's, and the text after it


class PackedImages:
    """Make it before the model is taken apart."""

    def __init__(self, loaded: Loaded, kernels: Kernels, reproducible: bool) -> None:
        model, self._info = loaded.model, loaded.info
        sighted = {name: own.model for name, own in loaded.models.items() if own.sight.facts}
        self.viewer = Viewer(sighted, kernels, reproducible) if loaded.sight.facts else None
        self._obstacle: str | None = None
        self._expected: tuple[Request, Tensor] | None = None
        if not self.viewer or model.config.model_type in TOWERS:
            return
        assert loaded.sight.sample
        picture, ids = loaded.sight.sample
        text = rehearsal.make_rows(self._info)[0]
        request = Request((*text, *ids, *text), Sampling(0), images=(picture,))
        if len(request.token_ids) > self._info.max_length:
            log.warning("the model takes no images, since its rows are too short for one")
            self.viewer = None
        elif getattr(model.config.get_text_config(), "use_bidirectional_attention", None):
            self._obstacle = "its image tokens attend both ways"
        else:
            with self._noted():
                row = torch.tensor([request.token_ids], device=model.device)
                images = image_inputs(model, row, [picture], loaded.sight.axis)
                logits = model(input_ids=row, use_cache=False, **images).logits
                self._expected = request, logits[0, -_COMPARED:].clone()

    def check(self, model: PackedModel, head: Head) -> None:
        if self._expected:
            request, expected = self._expected
            with self._noted():
                if gap := rehearsal.excess(
                    head(self._run(model, request)[-_COMPARED:]), expected, self._info
                ):
                    self._obstacle = f"with an image, it differs from its plain forward pass by {gap:.1%}"

    def settle(
        self, options: EngineOptions, infos: Mapping[str | None, ModelInfo]
    ) -> dict[str | None, ModelInfo]:
        """The models' facts. Raises Obstacle if images need the padded back end, and the options allow it."""
        if self._obstacle and not needs_packing(options):
            raise Obstacle(f"{self._obstacle}; for text alone, --backend packed is faster")
        if self._obstacle:
            log.warning("%s takes no images on the packed back end: %s", options.model, self._obstacle)
            self.viewer = None
        blind: dict[str, Any] = {"image_placeholder": None, "image_token_id": None, "image_tokens": 0}
        return {name: info if self.viewer else replace(info, **blind) for name, info in infos.items()}

    @property
    def run_tokens(self) -> int:
        """The most image tokens that one step has to hold together."""
        return self.viewer.reach.tokens if self.viewer else 0

    def _run(self, model: PackedModel, request: Request) -> Tensor:
        """In two chunks, of which the last is text."""
        layout, length = model.layout, len(request.token_ids)
        room = (layout.pages_for(length) * len(layout.tables), 2)
        runner = Runner(model, layout.allocate(*room, model.device, torch.zeros), 1, self.viewer)
        scheduler = Scheduler(Cache(layout, *room), 1, length - 4, model.short_length)
        scheduler.add(Sequence(Pending(request, False, lambda *_: None), 0, list(request.token_ids)))
        return torch.cat([runner.run(scheduler.next_step()) for _ in range(2)])

    @contextmanager
    def _noted(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an unlisted family's code may fail in any way
            self._obstacle = f"its images do not run on packed tokens ({describe(error)})"

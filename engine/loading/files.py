"""A model's files, in a folder or on the hub."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import errors, hf_hub_download

from ..adapters.settings import ADAPTER_FILE, Settings
from ..model_info import EngineOptions, ModelError
from .modules import list_modules

WEIGHT_FILES = (  # transformers takes the first of these that it finds
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOP_FILES = ("config.json", "modules.json", ADAPTER_FILE)


def base_of(adapter: str) -> str | None:
    """The model that an adapter says it was trained on."""
    return ModelFiles(EngineOptions(adapter), on_its_own=True).adapter_settings().base


class ModelFiles:
    """A file is looked for beside the transformer's weights, unless another `folder` is named.

    An adapter has its base's files, where it lacks its own. Unless `base` is given, that is the one it names.
    """

    def __init__(
        self, options: EngineOptions, base: "ModelFiles | None" = None, on_its_own: bool = False
    ) -> None:
        self.base: ModelFiles | None = None
        self.name = options.model
        self._trusted = options.trust_remote_code
        self.folder = Path(self.name) if Path(self.name).is_dir() else None
        self.found: set[Path] = set()  # those of a folder's files that have been asked for
        # Pinned by the first download, so that all files are of one revision.
        self.commit = None if self.folder else self._first_download(options.revision).parent.name
        self.modules = list_modules(self.read_json, options)
        self.subfolder = self.modules[0].path if self.modules else ""
        self.adapter = self.adapter_settings() if base or self.find(ADAPTER_FILE) else None
        self._own_modules = bool(self.modules)
        if on_its_own:
            return
        if self.adapter:
            self.base = base or self._named_base(self.adapter, options)
            self.modules = self.modules or self.base.modules
        elif self.modules and self.modules[0].name != "Transformer" and not self.find("config.json"):
            raise self.refusal(f"the module {self.modules[0].name}")
        if not self.find("config.json"):
            raise ModelError(f"{self.name} has no config.json; give a folder that save_pretrained wrote")

    @property
    def source(self) -> dict[str, Any]:
        """What `from_pretrained` needs beside the name."""
        return {"revision": self.commit, "subfolder": self.subfolder, "trust_remote_code": self._trusted}

    def find(self, name: str, folder: str | None = None) -> Path | None:
        if self.base and (name, folder) == ("config.json", None):
            return self.base.find(name)
        path, of_modules = self.find_own(name, folder), folder is not None or name.startswith("sentence_")
        inherited = self.base and not path and not (of_modules and self._own_modules)
        return self.base.find(name, folder) if self.base and inherited else path

    def find_own(self, name: str, folder: str | None = None) -> Path | None:
        name = str(PurePosixPath(self.subfolder if folder is None else folder, name))
        if self.folder:
            if not (path := self.folder / name).is_file():
                return None
            self.found.add(path)
            return path
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except errors.EntryNotFoundError:
            return None

    def read_json(self, name: str, folder: str | None = None) -> Any:
        """The file's content, or {} if the model has no such file."""
        return self._parsed(self.find(name, folder), name)

    def read_own_json(self, name: str) -> Any:
        return self._parsed(self.find_own(name), name)

    def weight_index(self, config: Any) -> tuple[str, Mapping[str, str]]:
        """The file that transformers takes for the weights, or ""; and if an index, each weight's part."""
        stated = getattr(config, "transformers_weights", None)
        name = next(filter(self.find, [stated] if stated else WEIGHT_FILES), "")
        return name, self.read_json(name).get("weight_map", {}) if name.endswith(".json") else {}

    def adapter_settings(self) -> Settings:
        if not self.find_own(ADAPTER_FILE):
            raise ModelError(
                f"{self.name} has no {ADAPTER_FILE}; give a folder that peft saved an adapter in"
            )
        return Settings.read(self.name, self.read_own_json(ADAPTER_FILE))

    def _named_base(self, adapter: Settings, options: EngineOptions) -> "ModelFiles":
        remedy = f"serve its base, with --lora NAME={self.name}"
        if self.find("config.json") and any(map(self.find, WEIGHT_FILES)):  # it may be merged already
            raise ModelError(
                f"{self.name} holds both a model and an {ADAPTER_FILE}; give each its own folder"
            )
        if not adapter.base:
            raise ModelError(f"the adapter {self.name} names no base model; {remedy}")
        try:
            named = replace(options, model=adapter.base, revision=adapter.base_revision)
            if ModelFiles(named, on_its_own=True).adapter:
                raise ModelError(f"{adapter.base} is an adapter too; merge that one first")
            return ModelFiles(named)
        except ModelError as error:
            raise ModelError(
                f"cannot read the base of the adapter {self.name}: {error}; or {remedy}"
            ) from error

    def _parsed(self, path: Path | None, name: str) -> Any:
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise ModelError(f"{self.name}: {name} is not valid JSON: {error}") from error

    def refusal(self, what: str, remedy: str | None = None) -> ModelError:
        """For something that the files declare and that we cannot compute."""
        message = f"{self.name} needs {what}, which batchyard cannot apply"
        return ModelError(f"{message}; {remedy}" if remedy else message)

    def _first_download(self, revision: str | None) -> Path:
        try:
            for name in _TOP_FILES[:-1]:
                with contextlib.suppress(errors.EntryNotFoundError):
                    return Path(hf_hub_download(self.name, name, revision=revision))
            return Path(hf_hub_download(self.name, _TOP_FILES[-1], revision=revision))
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated; accept its terms on the hub, and set HF_TOKEN"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{self.name} has no revision {revision}") from error
        except (errors.HFValidationError, errors.EntryNotFoundError, OSError) as error:
            raise ModelError(
                f"{self.name} is neither a folder nor a model that the hub will give us; "
                "check the name and the network, and set HF_TOKEN if it is private"
            ) from error

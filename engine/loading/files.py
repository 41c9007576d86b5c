"""A model's files, in a folder or on the hub."""

import contextlib
import json
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import errors, hf_hub_download

from ..model_info import EngineOptions, ModelError
from .modules import list_modules

_TOP_FILES = ("config.json", "modules.json", "adapter_config.json")


class ModelFiles:
    """A file is looked for beside the transformer's weights, unless another `folder` is named."""

    def __init__(self, options: EngineOptions) -> None:
        self.name = options.model
        self._trusted = options.trust_remote_code
        self.folder = Path(self.name) if Path(self.name).is_dir() else None
        self.found: set[Path] = set()  # those of a folder's files that have been asked for
        # Pinned by the first download, so that all files are of one revision.
        self.commit = None if self.folder else self._first_download(options.revision).parent.name
        self.modules = list_modules(self.read_json, options)
        self.subfolder = self.modules[0].path if self.modules else ""
        if self.modules and self.modules[0].name != "Transformer" and not self.find("config.json"):
            raise self.refusal(f"the module {self.modules[0].name}")
        if self.find("adapter_config.json"):  # which transformers passes over, unless peft is installed
            raise self.refusal("a peft adapter (adapter_config.json)", "merge it into its base model")
        if not self.find("config.json"):
            raise ModelError(f"{self.name} has no config.json; give a folder that save_pretrained wrote")

    @property
    def source(self) -> dict[str, Any]:
        """What `from_pretrained` needs beside the name."""
        return {"revision": self.commit, "subfolder": self.subfolder, "trust_remote_code": self._trusted}

    def find(self, name: str, folder: str | None = None) -> Path | None:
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
        path = self.find(name, folder)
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

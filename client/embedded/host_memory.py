"""How much memory this host has left, and how large a model's files are. Neither needs torch."""

import json
from contextlib import suppress
from pathlib import Path

import psutil

from ...engine.model_info import EngineOptions

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUP = Path("/proc/self/cgroup")


def available_bytes() -> int:
    """A container, or a Slurm job, may have much less than its host."""
    left = [psutil.virtual_memory().available]
    with suppress(OSError):
        own = Path(_OWN_GROUP.read_text().partition("0::/")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # it has no limit
                used = dict(map(str.split, (_GROUPS / group / "memory.stat").read_text().splitlines()))
                left.append(int((_GROUPS / group / "memory.max").read_text()) - int(used["anon"]))
    return int(min(left))


def stored_bytes(options: EngineOptions) -> int:
    """Of the weights in its folder or in the hub's cache. 0 if those do not tell."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(options.model)
    with suppress(OSError, ValueError, KeyError):  # its worker names what is wrong with it
        if not folder.is_dir():
            config = try_to_load_from_cache(options.model, "config.json", revision=options.revision)
            if not isinstance(config, str):
                return 0
            folder = Path(config).parent
        if (index := folder / "model.safetensors.index.json").exists():
            return int(json.loads(index.read_bytes())["metadata"]["total_size"])
        return (folder / "model.safetensors").stat().st_size
    return 0

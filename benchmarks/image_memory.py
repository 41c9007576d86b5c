"""Each process's peak memory while `batchyard run` captions a folder of photographs, and ten times as many.

python benchmarks/image_memory.py [--model MODEL] [--pictures 70 700] [--parquet]
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import sighted

SIZE = (1600, 1200)
GROUP_ROWS = 100  # as `datasets` writes images


def draw(folder: Path, count: int) -> list[Path]:
    """Blurred noise, which packs about as badly as a photograph."""
    folder.mkdir()
    for seed in range(count):
        noise = np.random.default_rng(seed).integers(0, 256, (SIZE[1] // 8, SIZE[0] // 8, 3), np.uint8)
        Image.fromarray(noise).resize(SIZE, Image.Resampling.BILINEAR).save(folder / f"{seed:06}.jpg")
    return sorted(folder.iterdir())


def as_parquet(paths: list[Path], file: Path) -> Path:
    schema = pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()})})
    with pq.ParquetWriter(file, schema) as writer:
        for start in range(0, len(paths), GROUP_ROWS):
            cells = [{"bytes": path.read_bytes(), "path": path.name} for path in paths[start:][:GROUP_ROWS]]
            writer.write_table(pa.table({"image": cells}, schema))
    return file


def peaks(rows: Path, model: str, home: Path) -> dict[str, int]:
    """The kernel's own record for each process, in MiB."""
    command = [sys.executable, "-m", "batchyard", "run", str(rows), "--image-column", "image", "-m", model]
    command += ["--template", "Describe it.", "-p", "max_tokens=4", "-o", str(home / "out.parquet")]
    variables = os.environ | {"BATCHYARD_DATA_DIR": str(home / "data")}
    client = psutil.Popen(command, env=variables, stderr=subprocess.DEVNULL)
    found: dict[str, int] = {}
    while client.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for process in [client, *client.children(recursive=True)]:
                peak = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                if name := "client" if process is client else role_of(process):
                    found[name] = max(found.get(name, 0), int(peak) // 1024)
        time.sleep(0.05)
    errors = pq.read_table(home / "out.parquet", columns=["error"])["error"]
    assert client.returncode == 0 and errors.null_count == len(errors)
    return found


def role_of(process: psutil.Process) -> str | None:
    words = " ".join(process.cmdline()).split()
    roles = {
        "--multiprocessing-fork": "engine",
        "worker": "worker",
        "coordinator": "coordinator",
        "API": "API",
    }
    return next((role for word, role in roles.items() if word in words), None)


def small_model() -> str:
    """Seeded, and quick whatever the pictures, but each is 3.9 MB once resized."""
    recipe = copy.deepcopy(sighted.LISTED["idefics3"])
    recipe["images"] |= {"size": {"longest_edge": 1024}, "max_image_size": {"longest_edge": 512}}
    recipe["config"]["vision_config"] |= {"image_size": 512, "patch_size": 64}
    recipe["config"]["model_type"] = "idefics3"
    sighted.OTHERS["large_tiles"] = recipe
    return str(sighted.sighted_model("large_tiles"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="unset: a tiny one, so that the service is what counts")
    parser.add_argument("--pictures", type=int, nargs="+", default=[70, 700])
    parser.add_argument("--parquet", action="store_true", help="as an image column, which the export has too")
    arguments = parser.parse_args()
    model = arguments.model or small_model()
    for count in arguments.pictures:
        with tempfile.TemporaryDirectory() as name:
            home = Path(name)
            paths = draw(home / "pictures", count)
            rows = as_parquet(paths, home / "rows.parquet") if arguments.parquet else home / "pictures"
            size = sum(path.stat().st_size for path in paths) >> 20
            found = ", ".join(f"{role} {peak:,}" for role, peak in peaks(rows, model, home).items())
            print(f"{count:,} pictures of {size:,} MiB: {found} MiB", flush=True)


if __name__ == "__main__":
    main()

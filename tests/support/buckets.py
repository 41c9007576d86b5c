"""A real S3 server on loopback: SeaweedFS. Every client is given its address, a region and keys."""

import json
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import pandas
import pyarrow.fs
from support.servers import find_program, wait_for

BUCKET = "tests"  # one for all, since a young server takes 15 s to make room for a second
REGION = "us-east-1"
KEYS = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}


def _free_ports(count):
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class S3Server:
    def __init__(self):
        self.program = find_program("weed", "seaweedfs", "micromamba install --channel conda-forge")
        self.folder = Path(tempfile.mkdtemp(prefix="batchyard-s3-"))
        identities = [
            {
                "name": key,
                "credentials": [{"accessKey": key, "secretKey": f"{key}-secret"}],
                "actions": actions,
            }
            for key, actions in KEYS.items()
        ]
        (self.folder / "keys.json").write_text(json.dumps({"identities": identities}))
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        self.ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.files = pyarrow.fs.S3FileSystem(
            access_key="writer",
            secret_key="writer-secret",
            region=REGION,
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
        )
        self.start()

    def start(self):
        options = self.ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": self.folder,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.minFreeSpace": "0",
            "filer.localSocket": self.folder / "filer.sock",
            "s3": "true",
            "s3.config": self.folder / "keys.json",
            "s3.localSocket": self.folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [self.program, "server", *(f"-{name}={value}" for name, value in options.items())]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        wait_for(self._takes_files, "S3", ignoring=OSError)

    def _takes_files(self):
        self.files.create_dir(BUCKET)
        self.put(f"s3://{BUCKET}/ready", b"yes")
        return True

    def stop(self):
        self.process.kill()
        self.process.wait()

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)

    def environment(self, key="writer"):
        """With all of these, no SDK looks for keys, a region or a server anywhere else."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": f"{key}-secret",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def new_url(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"

    def put(self, url, data):
        with self.files.open_output_stream(url.removeprefix("s3://"), compression=None) as file:
            file.write(data)


class Place:
    """A folder, reached with other code than batchyard's."""

    def fill(self, files):
        for name, data in files.items():
            self.put(name, data)
        return self

    def read(self, name):
        with self.files.open_input_file(f"{self.path}/{name}") as file:
            return file.read()

    def remove(self, name):
        self.files.delete_file(f"{self.path}/{name}")

    def names(self, below=""):
        """Of all the files, sorted."""
        folder = f"{self.path}/{below}".rstrip("/")
        found = self.files.get_file_info(
            pyarrow.fs.FileSelector(folder, recursive=True, allow_not_found=True)
        )
        return sorted(entry.path.removeprefix(f"{folder}/") for entry in found if entry.is_file)

    def frame(self, below):
        return pandas.read_parquet(f"{self.path}/{below}", filesystem=self.files)


class OnDisk(Place):
    def __init__(self, folder):
        folder.mkdir()
        self.url = self.path = str(folder)
        self.files = pyarrow.fs.LocalFileSystem()

    def put(self, name, data):
        path = Path(self.path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


class InBucket(Place):
    def __init__(self, server, url):
        self.url, self.path = url, url.removeprefix("s3://")
        self.server, self.files = server, server.files

    def put(self, name, data):
        self.server.put(f"{self.url}/{name}", data)

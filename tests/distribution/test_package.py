import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import httpx2
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.commands import EXAMPLES, ROOT, execute, output_of, running
from support.models import tiny_model

SHIPPED = {path.parent.name for path in ROOT.glob("*/__init__.py")}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The checkout without what git ignores, in a folder whose name is no Python name."""
    folder = tmp_path_factory.mktemp("source") / "my-clone.1"
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    """Built from the source distribution, so that one is whole too."""
    output_of(
        execute(source.parent, sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source)
    )
    return next(source.parent.glob("dist/*.whl"))


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    files = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    expected = {
        f"batchyard/{path}"
        for path in files
        if path.parts[0] in SHIPPED or path.parts[0].endswith((".py", ".typed"))
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_every_dependency_has_a_tested_version_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = re.findall(r"^([\w.-]+)==(\S+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    tested = {canonicalize_name(name): version for name, version in pins}
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert tested[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.fixture
def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Test"]):
        output_of(execute(source, "git", *command))
    return f"git+file://{source}"


@pytest.mark.install
@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_a_clean_install_runs_a_job_and_serves_the_dashboard(request, tmp_path, origin):
    programs = tmp_path / "venv" / "bin"
    output_of(execute(tmp_path, sys.executable, "-m", "venv", "venv"))
    install = [programs / "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    output_of(execute(tmp_path, *install, request.getfixturevalue(origin)))
    record = next(tmp_path.glob("venv/lib/*/site-packages/batchyard-*.dist-info/RECORD"))
    landed = {line.partition("/")[0] for line in record.read_text().splitlines()}
    assert landed == {"batchyard", record.parent.name, ".."}  # the last is the command

    job = [EXAMPLES / "questions.jsonl", "--model", tiny_model(), "--param", "max_tokens=4"]
    results = output_of(execute(tmp_path, programs / "batchyard", "run", *job)).splitlines()
    assert [json.loads(line)["response"]["status_code"] for line in results] == [200] * 6

    with running(tmp_path, programs / "batchyard", "serve", tiny_model(), "--port", 0) as serve:
        url = serve.wait_for_line(r"Ready. Dashboard: (\S+)")[1]
        with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
            script = re.search(r'<script type="module" src="(.*?)"', http.get("/").text)[1]
            assert http.get(script).text == (ROOT / "api/dashboard/static/main.js").read_text()
    shutil.rmtree(tmp_path / "venv")

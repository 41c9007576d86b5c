"""What can be known of the GPU path without a GPU: the compiler's reports, and steps on the meta device."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from batchyard.engine.networks import families
from support.families import DECODERS, ENCODERS, UNLISTED, WRAPPERS

ROOT = Path(__file__).parents[2]
PACKED = DECODERS | WRAPPERS | UNLISTED | ENCODERS
SHARED_BYTES = 99 * 1024  # of the smaller cards since Ampere
SPILLED_BYTES = 192  # for each thread; prefill with heads of 256 comes near it


def output_of(module, *arguments):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [ROOT / "tests", ROOT / "benchmarks", os.environ.get("PYTHONPATH", ROOT / "tests")]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    command = [sys.executable, "-m", module, *arguments]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="module")
def reports():
    return output_of("support.compile_kernels", "80", "90")


@pytest.fixture(scope="module")
def step_faults():
    return output_of("support.dry_run")


def faults_of(report):
    joins = (
        "WIDE=True EXACT=True" in report["kind"]
    )  # it may spill between pieces, but not while it reads keys
    found = {
        "shared memory": report["shared"] > SHARED_BYTES,
        "spills": report["spills_in_loops"] if joins else report["spilled"] > SPILLED_BYTES,
        "no tensor cores": report["products"] and not report["tensor_cores"],
        "a plain product": report["plain_products"],
    }
    return [fault for fault, present in found.items() if present]


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_soundly_at_published_sizes(reports, architecture):
    built = {
        report["kind"]: report for report in reports["published"] if report["architecture"] == architecture
    }
    sources = "".join(path.read_text() for path in (ROOT / "engine/kernels/gpu").glob("*.py"))
    assert {kind.split()[0] for kind in built} == set(re.findall(r"def (\w+_kernel)\(", sources))
    attentions = (
        "SIZE=128",
        "SIZE=256",
        "SIZE=512",
        "WIDE=True.*sinks",
        "WIDE=False.*sinks",
        "bias",
        "EXACT=True",
    )
    for variant in (*attentions, "relu", "strengths", "linear_kernel THEN=gate", "e4m3", "e2m1", "uint4"):
        assert any(re.search(variant, kind) for kind in built), variant
    assert {kind: faults_of(report) for kind, report in built.items() if faults_of(report)} == {}


def test_decoding_loads_the_next_keys_while_it_uses_the_last(reports):
    kinds = r"SIZE=(64|128|256) WIDE=False EXACT=False"
    assert {report["buffers"] for report in reports["published"] if re.search(kinds, report["kind"])} == {2}


def test_a_prompt_can_do_so_too(reports):
    hopper = [
        r for r in reports["published"] if "SIZE=128 WIDE=True" in r["kind"] and r["architecture"] == 90
    ]
    assert {report["buffers"] for report in [*hopper, reports["second choice"]]} == {2}
    assert not faults_of(reports["second choice"])


def test_misshapen_launches_are_caught(reports):
    assert [faults_of(report) for report in reports["misshapen"]] == [
        ["shared memory", "spills"],
        ["no tensor cores", "a plain product"],
    ]
    assert reports["misshapen"][0]["spills_in_loops"]


def test_every_listed_family_is_tried():
    texts = [settings.get("text_config", {}).get("model_type") for settings in PACKED.values()]
    tried = {*PACKED, *(f"{name}_text" for name in WRAPPERS), *texts}
    assert tried >= families._FAMILIES.keys()


@pytest.mark.parametrize("family", PACKED)
def test_a_step_needs_neither_the_host_nor_the_compiler(step_faults, family):
    assert not step_faults[family], "\n".join(step_faults[family])


def test_a_reproducible_step_needs_neither(step_faults):
    assert not step_faults["reproducible"], "\n".join(step_faults["reproducible"])


def test_a_step_with_adapters_needs_neither(step_faults):
    assert not step_faults["adapters"], "\n".join(step_faults["adapters"])


def test_a_reproducible_step_leaves_no_sum_to_torch(step_faults):
    assert step_faults["batch sums"] == {family: [] for family in PACKED}
    assert {"sum", "mean"} < set(step_faults["usual sums"])


def test_penalties_and_grammars_never_wait_for_the_device(step_faults):
    assert not step_faults["sampling"], step_faults["sampling"][0]


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        ("item", "the host reads a value"),
        ("nonzero", "torch.nonzero"),
        ("mask", "the host counts a mask"),
        ("download", "Cannot copy out of meta"),
        ("upload", "has a host tensor"),
        ("literal", "made from host data"),
        ("constant", "gate_kernel compiles again"),
        ("alignment", "gate_kernel compiles again"),
    ],
)
def test_a_mistake_in_a_step_is_caught(step_faults, mistake, fault):
    assert fault in "".join(step_faults[mistake]).splitlines()[0]

"""`kvrelay doctor --gpu` and `make gpu-check` on the CPU. Each kernel meets the reference here."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from gpucheck.parts import PARTS
from kvrelay.gpucheck import report
from kvrelay.gpucheck.parts import Part
from support.interpreter import gpu_check, interpreted

pytestmark = pytest.mark.triton

# The first three have their own tests, and `shapes-1` is run through the command.
RUN_ELSEWHERE = ("handoff", "sampler", "exact-sparse", "shapes-1")
OTHER_PARTS = [
    name for name, part in PARTS.items() if not (part.needs_gpu or name in RUN_ELSEWHERE)
]
# This takes the place of the module that opens a device, and so spares each part torch's import.
SCRIPTED_PARTS = """
import os, sys, time, types
from kvrelay.errors import StartError

opening = sys.modules["kvrelay.kernels.cuda.opening"] = types.ModuleType("opening")
opening.open_device = lambda dtype, gpu: dtype

def passes(device, *, small):
    print("a library's noise")
    return f"fine in {device}"

def is_wrong(device, *, small):
    yield "a first figure"
    raise StartError("off by 3")

def lacks_a_package(device, *, small):
    import no_such_package

def has_a_bug(device, *, small):
    return 1 / 0

def crashes(device, *, small):
    print("an illegal memory access", file=sys.stderr, flush=True)
    os.abort()

def hangs(device, *, small):
    yield str(os.getpid())
    time.sleep(600)
"""


def lines_of_part(name):
    return list(PARTS[name].run(gpu=None))


def doctor(*flags, **environment):
    command = [sys.executable, "-m", "kvrelay", "doctor", *flags]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture
def scripted_parts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SCRIPTED_PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda *names, **fields: {n: Part(f"sitecustomize:{n}", **fields) for n in names}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_PARTS)
def test_a_part_passes_under_the_interpreter(name):
    assert interpreted(lines_of_part, name)


@pytest.mark.slow
def test_doctor_reports_the_versions_and_a_part():
    done = doctor("--gpu", "--gpu-interpreter", "--gpu-parts", "shapes-1", "--json")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert {"kvrelay", "Driver", "GPUs", "torch", "Triton", "Interpreter"} < checks.keys()
    assert checks["shapes-1"]["status"] == "ok"
    assert "agree with the reference" in checks["shapes-1"]["detail"]
    assert "speed" not in checks


def test_a_part_that_fails_says_why_and_hides_no_other(scripted_parts):
    parts = scripted_parts("crashes", "is_wrong", "lacks_a_package", "has_a_bug", "passes")
    found = {
        finding.name: finding
        for finding in report.run_parts(parts, interpreted=False, started_s=time.monotonic())
    }
    assert [finding.status for finding in found.values()] == [*["failed"] * 4, "ok"]
    assert "killed by SIGABRT" in found["crashes"].detail
    assert "an illegal memory access" in found["crashes"].detail
    assert found["is_wrong"].detail.startswith("a first figure")
    assert found["is_wrong"].detail.endswith("\noff by 3")
    assert "no_such_package is not installed" in found["lacks_a_package"].detail
    assert "ZeroDivisionError" in found["has_a_bug"].detail
    assert "has_a_bug()" in found["has_a_bug"].detail
    assert found["passes"].detail.startswith("fine in bfloat16")


def test_a_part_that_hangs_is_ended_and_keeps_its_lines(scripted_parts, monkeypatch):
    monkeypatch.setattr(report, "TOTAL_LIMIT_S", 5.0)
    parts = scripted_parts("hangs", "passes", is_timed=True)
    hung, late = report.run_parts(parts, interpreted=False, started_s=time.monotonic())
    assert hung.status == late.status == "failed"
    assert "ran out of time" in hung.detail
    assert not psutil.pid_exists(int(hung.detail.split()[0]))
    assert late.detail.startswith("Not run")


def test_without_a_gpu_both_commands_say_so_and_fail():
    for done in doctor("--gpu", CUDA_VISIBLE_DEVICES=""), gpu_check(CUDA_VISIBLE_DEVICES=""):
        assert done.returncode == 1
        assert "no NVIDIA GPU is visible (CUDA_VISIBLE_DEVICES is '')" in done.stdout
        assert "torch" not in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "--gpu-parts", "sped"], "There is no part sped. There are: bf16-attention"),
        (["--gpu-interpreter"], "need --gpu"),
    ],
)
def test_wrong_flags_are_refused(flags, message):
    done = doctor(*flags)
    assert done.returncode != 0
    assert message in done.stderr

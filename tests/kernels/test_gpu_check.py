"""`make gpu-check` on the CPU. This is where each kernel meets the reference, interpreted."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpucheck.parts import PARTS

pytestmark = pytest.mark.triton
ROOT = Path(__file__).parents[2]


def gpu_check(*arguments, first_on_path=ROOT, **environment):
    path = os.pathsep.join(map(str, [first_on_path, ROOT, ROOT / "tests"]))
    return subprocess.run(
        [sys.executable, "-m", "gpucheck", *arguments],
        env=os.environ | environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("name", [name for name, part in PARTS.items() if part.on_cpu])
def test_a_part_passes_under_the_interpreter(name):
    done = gpu_check("--device", "cpu", name)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"== {name}: passed" in done.stdout


def test_a_missing_package_or_a_crash_hides_no_other_part(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import os, sys\n"
        "if 'sampler' in sys.argv: os.kill(os.getpid(), 9)\n"
        "import no_such_package\n"
    )
    done = gpu_check("--device", "cpu", "sampler", "speed", first_on_path=tmp_path)
    assert done.returncode == 1
    assert "no_such_package is not installed" in done.stdout
    assert done.stdout.split()[-5:] == ["sampler", "FAILED", "speed", "NOT", "RUN"]


def test_without_a_gpu_it_says_so_and_fails():
    done = gpu_check(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "no NVIDIA GPU is visible (CUDA_VISIBLE_DEVICES is '')" in done.stderr

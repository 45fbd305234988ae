"""`make gpu-check` on the CPU. This is where each kernel meets the reference, interpreted."""

import pytest

from gpucheck.parts import PARTS
from support.interpreter import gpu_check, interpreted

pytestmark = pytest.mark.triton

# The handoff starts a cluster, so its test is in tests/e2e. The sampler is run by the command.
OTHER_PARTS = [
    name for name, part in PARTS.items() if part.on_cpu and name not in ("handoff", "sampler")
]


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_PARTS)
def test_a_part_passes_under_the_interpreter(name):
    interpreted(PARTS[name].run, None)


@pytest.mark.slow
def test_the_command_runs_the_samplers_part_and_says_that_it_passed():
    done = gpu_check("--device", "cpu", "sampler")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "== sampler: passed" in done.stdout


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

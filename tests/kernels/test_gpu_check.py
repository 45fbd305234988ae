"""`make gpu-check` on the CPU. This is where each kernel meets the reference, interpreted."""

import pytest

from gpucheck.parts import PARTS
from support.interpreter import assert_part_passes, gpu_check

pytestmark = pytest.mark.triton

# The handoff starts a cluster, so its test is in tests/e2e.
PARTS_WITHOUT_A_CLUSTER = [
    name for name, part in PARTS.items() if part.on_cpu and name != "handoff"
]


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS_WITHOUT_A_CLUSTER)
def test_a_part_passes_under_the_interpreter(name):
    assert_part_passes(name)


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

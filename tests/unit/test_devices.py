"""Choosing a device, with a stand-in for the CUDA driver that reports two GPUs."""

import os
import subprocess
import sys

import pytest

from kvrelay.errors import StartError
from kvrelay.kernels.choice import choose_kernels
from kvrelay.kernels.cuda.gpus import gpu_environment

# The variable ARCH sets the GPUs' architecture. With 0, the driver finds no GPU.
DRIVER_SOURCE = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return atoi(getenv("ARCH")) ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Fake"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (80ull + device) << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
  *value = which == 75 ? atoi(getenv("ARCH")) / 10 : which == 76 ? atoi(getenv("ARCH")) % 10 : -1;
  return 0;
}
"""
CHOOSE_SCRIPT = """
import sys
from kvrelay.kernels.choice import choose_kernels
from kvrelay.kernels.cuda.gpus import visible_gpus
from kvrelay.config.engine import EngineOptions
print([(gpu.arch, gpu.total_bytes >> 30) for gpu in visible_gpus()])
print(choose_kernels("auto") == "triton", EngineOptions(dtype="half").storage_dtype)
assert not {"torch", "triton"} & set(sys.modules)
"""


@pytest.mark.parametrize(
    ("arch", "torch_cuda", "printed", "warning"),
    [
        (90, "13.0", "[(90, 80), (90, 81)]\nTrue float16\n", ""),
        (0, "13.0", "[]\nFalse bfloat16\n", ""),
        (75, "13.0", "False bfloat16\n", "the Fake is sm_75, and sm_80 or later is needed"),
        (90, None, "False bfloat16\n", "torch 2.13.0 was built without CUDA"),
    ],
)
def test_auto_takes_a_usable_gpu_and_says_why_it_leaves_another(
    tmp_path, arch, torch_cuda, printed, warning
):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER_SOURCE, text=True, check=True)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text(f"__version__ = '2.13.0'\ncuda = {torch_cuda!r}")
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "ARCH": str(arch)}
    done = subprocess.run(
        [sys.executable, "-c", CHOOSE_SCRIPT],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(printed)
    if warning:
        assert warning in done.stderr
    else:
        assert not done.stderr


@pytest.mark.parametrize(("kernels", "device"), [("reference", "cuda"), ("triton", "cpu")])
def test_kernels_of_another_device_are_refused(kernels, device):
    with pytest.raises(StartError, match=f"--kernels {kernels} does not run on --device {device}"):
        choose_kernels(kernels, device)


def test_a_worker_gets_its_gpus_first_and_none_that_is_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-8f2c,1")
    orders = [gpu_environment(first, 3)["CUDA_VISIBLE_DEVICES"] for first in (0, 1, 5)]
    assert orders == ["5,GPU-8f2c,1", "GPU-8f2c,1,5", "1,5,GPU-8f2c"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert gpu_environment(1, 2) == {"CUDA_VISIBLE_DEVICES": "1,0"}

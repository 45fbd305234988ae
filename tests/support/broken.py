"""Environments that are broken for real, and a driver that pretends to have GPUs."""

import ctypes
import itertools
import subprocess

_DRIVER = """
#include <string.h>
extern "C" {
int cuInit(int) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int, int) { strcpy(name, "Pretend H100"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int) { *bytes = 81559ull << 20; return 0; }
int cuDeviceGetAttribute(int *value, int which, int) { *value = which == 75 ? 9 : 0; return 0; }
}
"""


def compile_library(path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-shared", "-fPIC", "-o", path, "-x", "c++", "-", "-x", "none", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def package(root, name, source):
    (root / name).mkdir(parents=True, exist_ok=True)
    (root / name / "__init__.py").write_text(source)
    return root / name


def cuda_torch(root):
    """Writes a torch that says that it was built for CUDA 12.8, and can do nothing."""
    source = (
        "from types import SimpleNamespace\nfrom torch import version\n"
        "__version__, cuda = version.__version__, SimpleNamespace(is_available=lambda: False)\n"
    )
    folder = package(root, "torch", source)
    (folder / "version.py").write_text("__version__ = '2.13.0+cu128'\ncuda: str = '12.8'\n")


def two_gpus(root):
    """Returns the variables under which a process finds a driver with two GPUs of 80 GB."""
    compile_library(root / "libcuda.so.1", _DRIVER)
    cuda_torch(root)
    return {"LD_LIBRARY_PATH": str(root), "PYTHONPATH": str(root)}


def needing_cudart(root, *names):
    """Writes packages that link to a missing CUDA runtime, and returns its major version.

    That is 13, unless this machine has CUDA 13.
    """
    for major in itertools.count(13):
        try:
            ctypes.CDLL(f"libcudart.so.{major}")
        except OSError:
            break
    runtime = compile_library(root / "gone.so", "int runtime;", f"-Wl,-soname,libcudart.so.{major}")
    for name in names:
        folder = package(root, name, "from . import _bindings\n")
        compile_library(
            folder / "_bindings.so", "extern int runtime; int *use = &runtime;", runtime
        )
    runtime.unlink()
    return major


def aborting(root, name):
    """Writes a package whose native module throws std::bad_alloc as it is loaded."""
    source = "#include <new>\nstatic int never = (throw std::bad_alloc(), 0);"
    compile_library(package(root, name, "from . import _native\n") / "_native.so", source)

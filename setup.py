"""Builds the CPU kernels, as one library for each instruction set. pyproject.toml has the rest.

With KVRELAY_BUILD_KERNELS=host, it builds only the library that this processor would use.
"""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

SOURCES = Path("kvrelay/kernels/cpu/csrc")
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    # Contraction would let the compiler round one row differently in different tile shapes.
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-wrapv",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-pthread",
]

# Each library is listed with the processor features that it uses, from the slowest to the fastest.
TARGETS = {"portable": []}
if platform.machine() == "x86_64":
    TARGETS["avx2"] = ["avx2", "fma"]
    TARGETS["avx512"] = ["fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"]
    TARGETS["avx512bf16"] = [*TARGETS["avx512"], "avx512bf16"]


BUILD_KERNELS = os.environ.get("KVRELAY_BUILD_KERNELS") or "all"
if BUILD_KERNELS not in ("all", "host"):
    raise SystemExit(f"KVRELAY_BUILD_KERNELS must be all or host, and not {BUILD_KERNELS!r}.")


def chosen_targets():
    if BUILD_KERNELS == "all":
        return list(TARGETS)
    # Linux writes avx512_bf16 where the compiler writes avx512bf16.
    features = set(Path("/proc/cpuinfo").read_text().replace("_", "").split())
    return [name for name, needed in TARGETS.items() if features.issuperset(needed)]


class BuildKernels(build_ext):
    """The libraries share a source file, so each needs a folder of its own for the object file."""

    def build_extensions(self):
        if BUILD_KERNELS == "host":
            self.build_fastest()
        else:
            self.parallel = len(os.sched_getaffinity(0))
            super().build_extensions()

    def build_fastest(self):
        """Builds one library. If the compiler is too old for the fastest, the next is tried."""
        for extension in reversed(self.extensions):
            try:
                self.build_extension(extension)
            except (CCompilerError, ExecError) as error:
                self.warn(f"{extension.name} could not be built: {error}")
            else:
                return

    def build_extension(self, ext):
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


setup(
    ext_modules=[
        Extension(
            f"kvrelay.kernels.cpu._{name}",
            sources=[str(SOURCES / "library.cpp")],
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=[*FLAGS, *(f"-m{feature}" for feature in TARGETS[name])],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # Without a compiler the install goes on, and torch does the work.
        )
        for name in chosen_targets()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

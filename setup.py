"""Builds the CPU kernels, one library an instruction set. The rest is in pyproject.toml."""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kvrelay/kernels/cpu/csrc")
# Contraction would let the compiler round one row differently in different tile shapes.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"]
FLAGS += ["-fno-strict-aliasing", "-fvisibility=hidden", "-pthread"]
TARGETS = {"portable": []}
if platform.machine() == "x86_64":
    TARGETS["avx2"] = ["-mavx2", "-mfma"]
    TARGETS["avx512"] = ["-mfma", *(f"-mavx512{part}" for part in "f bw dq vl".split())]
    TARGETS["avx512bf16"] = [*TARGETS["avx512"], "-mavx512bf16"]


class BuildSideBySide(build_ext):
    """The libraries share a source file, so each needs a folder of its own for the object file."""

    def build_extensions(self):
        self.parallel = len(os.sched_getaffinity(0))
        super().build_extensions()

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
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # without a compiler the install goes on, and torch does the work
        )
        for name, flags in TARGETS.items()
    ],
    cmdclass={"build_ext": BuildSideBySide},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

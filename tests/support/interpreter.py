"""Runs the GPU's code under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from kvrelay.kernels.choice import use_interpreter

ROOT = Path(__file__).parents[2]


def use_quick_interpreter():
    """Makes this process interpret kernels, and skips some work that Triton only repeats.

    The interpreter patches all of triton.language again at each launch, and at each call of a
    @triton.jit function. A process that never compiles can keep the first patches for good.
    """
    use_interpreter()
    from triton.runtime import interpreter  # Triton reads the switch as it is imported.

    patch_language = interpreter._patch_lang
    patched_modules = set()
    nothing_to_restore = SimpleNamespace(restore=lambda: None)

    def patch_language_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return nothing_to_restore

    interpreter._patch_lang = patch_language_once


def gpu_check(*arguments, first_on_path=ROOT, **environment):
    """Runs what `make gpu-check` runs, and returns the finished process."""
    path = os.pathsep.join(map(str, [first_on_path, ROOT, ROOT / "tests"]))
    return subprocess.run(
        [sys.executable, "-m", "gpucheck", *arguments],
        env=os.environ | environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


def assert_part_passes(name):
    done = gpu_check("--device", "cpu", name)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"== {name}: passed" in done.stdout

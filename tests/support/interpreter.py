"""Runs the GPU's code under Triton's interpreter."""

import functools
import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from kvrelay.kernels.choice import use_interpreter
from support.repeated_arithmetic import skip_repeated_arithmetic

ROOT = Path(__file__).parents[2]
_YOUNG_OBJECTS = 50_000
_SITECUSTOMIZE = """
from kvrelay.kernels import choice
from support.interpreter import use_quick_interpreter

choice.use_interpreter = use_quick_interpreter
"""


def interpreted(function, *arguments):
    """Calls a function in another process, because Triton is told to interpret as it is imported.

    All tests share that process. It imports the function's module, which is why such a module
    leaves the import of transformers to the tests that need it.
    """
    return _interpreting_process().submit(function, *arguments).result()


@functools.cache
def _interpreting_process():
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, initializer=use_quick_interpreter)


def quick_interpreter_environment(folder):
    """Returns variables with which a worker that turns the interpreter on gets the quick one."""
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return {"PYTHONPATH": _python_path(folder)}


def _python_path(first):
    folders = [first, os.environ.get("PYTHONPATH"), ROOT, ROOT / "tests"]
    return os.pathsep.join(str(folder) for folder in folders if folder)


@functools.cache
def use_quick_interpreter():
    """Makes this process interpret kernels, and skips work that Triton repeats or throws away."""
    gc.set_threshold(_YOUNG_OBJECTS)  # The collector would walk all of torch again and again.
    use_interpreter()
    from triton.language import core  # Triton reads the switch as it is imported.
    from triton.runtime import interpreter

    _keep_language_patched(interpreter)
    _skip_unread_overflow_checks(interpreter.interpreter_builder)
    _build_each_block_type_once(core.block_type)
    _describe_each_tensor_type_once(core.tensor)
    _skip_broadcasts_of_equal_shapes(interpreter.interpreter_semantic)
    skip_repeated_arithmetic(core, interpreter)
    interpreter._get_np_dtype = _cached_by_name(interpreter._get_np_dtype)


def _keep_language_patched(interpreter):
    """Keeps the first patches for good, which a process that never compiles can do.

    The interpreter would patch all of triton.language again at each launch, and at each call of a
    @triton.jit function.
    """
    patch_language = interpreter._patch_lang
    patched_modules = set()
    nothing_to_restore = SimpleNamespace(restore=lambda: None)

    def patch_language_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return nothing_to_restore

    interpreter._patch_lang = patch_language_once


def _skip_unread_overflow_checks(builder):
    """Triton redoes all integer arithmetic in 64 bits, but only its debug mode reads the result."""
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _build_each_block_type_once(block_type):
    """Triton would build and validate the type of every operation's result anew."""
    build = block_type.__init__
    built = {}

    def build_or_share(self, element_ty, shape):
        sizes = [getattr(size, "value", size) for size in shape]  # Some are in a constexpr.
        key = (element_ty.name, *sizes)
        if key not in built:
            build(self, element_ty, shape)
            built[key] = self.__dict__
        self.__dict__ = built[key]

    block_type.__init__ = build_or_share


def _describe_each_tensor_type_once(tensor):
    """All that a tensor holds beside its data, such as its shape, follows from its type."""
    build = tensor.__init__

    def build_or_copy(self, handle, type):
        fields = getattr(type, "fields_of_tensors", None)
        if fields is None:
            build(self, None, type)
            fields = type.fields_of_tensors = self.__dict__
        self.__dict__ = {**fields, "handle": handle}

    tensor.__init__ = build_or_copy


def _skip_broadcasts_of_equal_shapes(semantic):
    """Triton compares two shapes slowly, through tuples of its own."""
    broadcast = semantic.broadcast_impl_value

    def broadcast_if_unequal(left, right):
        are_blocks = left.type.is_block() and right.type.is_block()
        if are_blocks and left.type.shape.values == right.type.shape.values:
            return left, right
        return broadcast(left, right)

    semantic.broadcast_impl_value = broadcast_if_unequal


def _cached_by_name(function):
    """Caches a function of one of Triton's types, some of which cannot be hashed."""
    results = {}

    def cached(type):
        if type.name not in results:
            results[type.name] = function(type)
        return results[type.name]

    return cached


def gpu_check(*arguments, **environment):
    """Runs what `make gpu-check` runs, and returns the finished process."""
    return subprocess.run(
        [sys.executable, "-m", "gpucheck", *arguments],
        env=os.environ | environment | {"PYTHONPATH": _python_path(ROOT)},
        capture_output=True,
        text=True,
    )

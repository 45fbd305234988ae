"""Compiles, without a GPU, exactly the kernels that a back end would launch on one.

The back end runs on meta tensors, which have shapes and alignments but no memory. Each launch goes
through Triton's own argument binding, so it gets the specialization that it would get on a GPU.
"""

import functools
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.device import COMPILER_OPTIONS, Device
from kvrelay.models.loader.choice import open_weights
from support import sass

COMPILE_ALL = bool(os.environ.get("KVRELAY_COMPILE_ALL"))
# The most shared memory that one block may ask for, by the CUDA programming guide's table.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512
_MAX_TOKENS = 8192
_H100_SM_COUNT = 132
_HOLLOW_RANKS = 4
_DRAFTED_ROWS = 4
_RECOMPUTED_ROWS = 2000


@dataclass(frozen=True)
class Cubin:
    """One compiled kernel, and the resources that it takes."""

    name: str
    constants: dict
    tensors: frozenset  # the names of the tensor arguments that were not None
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    uses_wgmma: bool
    warps: int
    stages: int
    binary: bytes = field(repr=False)
    ptx: str = field(repr=False)
    ttgir: str = field(repr=False)  # Triton's own form, which says what each thread holds

    @functools.cached_property
    def hot_loops(self):
        """The innermost loops that use the tensor cores, or all innermost loops if none does."""
        listing = _run_on(self.binary, triton.knobs.nvidia.nvdisasm.path, "--print-code")
        return sass.hot_loops(listing, self.warps)

    @property
    def hot_loop(self):
        """The shortest hot loop. A kernel's other ones handle edges, such as masked blocks."""
        return min(self.hot_loops, key=len)


def assert_fit(cubins, arch):
    assert not [cubin for cubin in cubins if cubin.shared_bytes > SHARED_KIB[arch] * 1024]
    assert not [cubin for cubin in cubins if cubin.tensor_memory_columns > TENSOR_MEMORY_COLUMNS]
    spilling = [cubin for cubin in cubins if cubin.spilled_bytes]
    if COMPILE_ALL:  # Among all shapes and tiles, some spill a little outside their hot loops.
        spilling = [cubin for cubin in spilling if any(loop.spills for loop in cubin.hot_loops)]
    assert not spilling


class CompilingDevice(Device):
    """Compiles each kernel for an architecture, in place of launching it.

    Of each kernel's tiles it takes the one at index `candidate`, or the last if there are fewer.
    With `only`, it skips the kernels that have other names.
    """

    def __init__(self, dtype, arch, candidate=0, only=None):
        super().__init__(dtype, torch_device="meta", arch=arch, sm_count=_H100_SM_COUNT)
        self.candidate = candidate
        self.most_candidates = 1  # that any kernel has offered
        self._only = only
        self.compiled = {}  # by hash: a kernel, and the arguments of its first launch
        target = GPUTarget("cuda", arch, warp_size=32)
        # Triton keeps its kernels by device, so each architecture poses as a device.
        self._driver = SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: arch,
            get_current_stream=lambda _: 0,
        )

    def tile(self, kind, candidates):
        self.most_candidates = max(self.most_candidates, len(candidates))
        return candidates[min(self.candidate, len(candidates) - 1)]

    def launch(self, kernel, grid, **arguments):
        assert 0 < grid[0] < 2**31
        assert all(0 < size < 2**16 for size in grid[1:])
        if self._only is not None and kernel.__name__ not in self._only:
            return
        driver = triton.runtime.driver
        previous = driver._active
        driver.set_active(self._driver)
        try:
            compiled = kernel.warmup(grid=grid, **arguments, **COMPILER_OPTIONS)
        finally:
            driver.set_active(previous)
        self.compiled.setdefault(compiled.hash, (compiled, arguments))

    def cubins(self):
        return [_inspect(kernel, arguments) for kernel, arguments in self.compiled.values()]


class HollowWeights:
    """A model's weights, with their encodings and no values."""

    def __init__(self, source):
        self.encoding = source.encoding
        self.order = source.order
        self.kv_scales = source.kv_scales

    def row_chunks(self, weight):
        return iter(())

    def floats(self, weight):
        return np.zeros(weight.shape, np.float32)


def hollow_program(model, dtype, kv_dtype=None, quantization=None, max_tokens=_MAX_TOKENS):
    """Returns a program with no values in its weights. Its collectives only get shapes right."""
    settings = Settings(
        dtype=dtype,
        kv_dtype=kv_dtype or dtype,
        pages=(8,) * len(model.layout.groups),
        max_positions=max_tokens,
        max_tokens=max_tokens,
        threads=1,
    )
    source = HollowWeights(open_weights(model, quantization, dummy=True))
    ranks = SimpleNamespace(
        size=_HOLLOW_RANKS,
        stack=lambda values: values.new_empty(_HOLLOW_RANKS, *values.shape),
        all_to_all=torch.empty_like,
        all_gather=lambda rows, widths: rows.new_empty(len(rows), sum(widths)),
    )
    return Program(model.graph, model.layout, source, settings, ranks)


def hollow_backend(model, device, offload_bytes=0, **options):
    """Returns a back end for a device of meta tensors."""
    program = hollow_program(model, device.dtype_name, **options)
    return TritonBackend(program, device, max_sequences=64, offload_bytes=offload_bytes)


def compile_model(model, arch, dtype, every_candidate=False, only=None, **options):
    """Returns the kernels of steps with prompt rows, with reply rows, and with both.

    They have their default tiles, or with `every_candidate` each tile that a tuner could choose.
    """
    device = CompilingDevice(dtype, arch, only=only)
    backend = hollow_backend(model, device, **options)
    _launch_each_kind_of_step(backend)
    while every_candidate and device.candidate + 1 < device.most_candidates:
        device.candidate += 1
        _launch_each_kind_of_step(backend)
    return device.cubins()


def _launch_each_kind_of_step(backend):
    def segment(length, is_reply):
        return replace(backend.dummy_segment(length), is_reply=is_reply)

    decode = segment(1, is_reply=True)
    backend.launch([segment(_MAX_TOKENS - 1, is_reply=False), decode])
    backend.launch([segment(1, is_reply=False)])
    backend.launch([decode] * 3)
    backend.launch([segment(_DRAFTED_ROWS, is_reply=True), decode])
    backend.launch([segment(_RECOMPUTED_ROWS, is_reply=True)])


def compile_probe(probe, device):
    """Adds the kernels of a probe's decode step to those that the device has compiled."""
    backend = TritonBackend(probe.program(device.dtype_name), device, max_sequences=1)
    backend.launch([backend.dummy_segment(1)])


def _run_on(binary, *command):
    """Returns what a tool prints about a cubin."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        done = subprocess.run([*command, file.name], capture_output=True, text=True, check=True)
    return done.stdout


def _inspect(kernel, arguments):
    binary = kernel.asm["cubin"]
    output = _run_on(binary, triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
    usage = re.search(r"REG:(?P<registers>\d+) STACK:(?P<stack>\d+)", output)
    return Cubin(
        name=kernel.name,
        constants={name: value for name, value in arguments.items() if name.isupper()},
        tensors=frozenset(name for name, value in arguments.items() if torch.is_tensor(value)),
        registers=int(usage["registers"]),
        spilled_bytes=int(usage["stack"]),
        shared_bytes=kernel.metadata.shared,
        tensor_memory_columns=getattr(kernel.metadata, "tmem_size", None) or 0,
        uses_wgmma="wgmma.mma_async" in kernel.asm["ptx"],
        warps=kernel.metadata.num_warps,
        stages=kernel.metadata.num_stages,
        binary=binary,
        ptx=kernel.asm["ptx"],
        ttgir=kernel.asm["ttgir"],
    )

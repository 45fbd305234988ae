"""Compiles, without a GPU, exactly the kernels that a back end would launch on one.

The back end runs on meta tensors, which have shapes and alignments but no memory. Each launch goes
through Triton's own argument binding, so it gets the specialization that it would get on a GPU.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.device import COMPILER_OPTIONS, Device
from kvrelay.models.loader.choice import open_weights

# The most shared memory that one block may ask for, by the CUDA programming guide's table.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512
_MAX_TOKENS = 8192
_H100_SM_COUNT = 132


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


class CompilingDevice(Device):
    """Compiles each kernel for an architecture, in place of launching it."""

    def __init__(self, dtype, arch):
        super().__init__(dtype, torch_device="meta", arch=arch, sm_count=_H100_SM_COUNT)
        self.compiled = {}  # by hash: a kernel, and the arguments of its first launch
        target = GPUTarget("cuda", arch, warp_size=32)
        # Triton keeps its kernels by device, so each architecture poses as a device.
        self._driver = SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: arch,
            get_current_stream=lambda _: 0,
        )

    def launch(self, kernel, grid, **arguments):
        assert 0 < grid[0] < 2**31
        assert all(0 < size < 2**16 for size in grid[1:])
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


def hollow_backend(model, device, kv_dtype=None, quantization=None, offload_bytes=0):
    """Returns a back end for a device of meta tensors. Its collectives only get shapes right."""
    settings = Settings(
        dtype=device.dtype_name,
        kv_dtype=kv_dtype or device.dtype_name,
        pages=(8,) * len(model.layout.groups),
        max_positions=_MAX_TOKENS,
        max_tokens=_MAX_TOKENS,
        threads=1,
    )
    source = HollowWeights(open_weights(model, quantization, dummy=True))
    ranks = SimpleNamespace(
        all_reduce=lambda rows: None,
        all_gather=lambda rows, widths: rows.new_empty(len(rows), sum(widths)),
    )
    program = Program(model.graph, model.layout, source, settings, ranks)
    return TritonBackend(program, device, max_sequences=64, offload_bytes=offload_bytes)


def compile_model(model, arch, dtype, **options):
    """Returns the kernels of a step with a long prefill, and of a decode step."""
    backend = hollow_backend(model, CompilingDevice(dtype, arch), **options)
    decode = backend.dummy_segment(1)
    backend.launch([backend.dummy_segment(_MAX_TOKENS - 1), decode])
    backend.launch([decode] * 3)
    return backend.device.cubins()


def compile_probe(probe, device):
    """Adds the kernels of a probe's decode step to those that the device has compiled."""
    backend = TritonBackend(probe.program(device.dtype_name), device, max_sequences=1)
    backend.launch([backend.dummy_segment(1)])


def _inspect(kernel, arguments):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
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
    )

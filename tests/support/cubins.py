"""Compiles, without a GPU, exactly the kernels that a back end would launch on one.

The back end runs on meta tensors, which have shapes and alignments but no memory. Each launch goes
through Triton's own argument binding, so it gets the specialization that it would get on a card.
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
from kvrelay.kernels.cuda.backend import DummySegment, TritonBackend
from kvrelay.kernels.cuda.device import COMPILER_OPTIONS, Device
from kvrelay.models.loader.choice import open_weights

# The most that one block may ask for, from the CUDA programming guide's table.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512
_ROWS = 8192


@dataclass(frozen=True)
class Cubin:
    name: str
    settings: dict
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    wgmma: bool


class Compiler(Device):
    def __init__(self, dtype, arch):
        super().__init__(dtype, "meta", arch, processors=132)
        self.kernels = {}
        target = GPUTarget("cuda", arch, 32)
        # Triton keeps its kernels by device, so each architecture poses as one.
        self._driver = SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: arch,
            get_current_stream=lambda _: 0,
        )

    def launch(self, kernel, grid, *args, **settings):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
        driver = triton.runtime.driver
        before = driver._active
        driver.set_active(self._driver)
        try:
            compiled = kernel.warmup(*args, grid=grid, **settings, **COMPILER_OPTIONS)
        finally:
            driver.set_active(before)
        named = dict(zip(kernel.arg_names, args, strict=False)) | settings
        shown = {k: v for k, v in named.items() if k.isupper()}
        shown |= {k: True for k, v in named.items() if isinstance(v, torch.Tensor)}
        self.kernels.setdefault(compiled.hash, (compiled, shown))

    def cubins(self):
        return [_inspect(*entry) for entry in self.kernels.values()]


class Hollow:
    """A model's weights, with their encodings and no values."""

    def __init__(self, weights):
        self.encoding, self.order = weights.encoding, weights.order
        self.kv_scales = weights.kv_scales

    def row_chunks(self, weight):
        return iter(())

    def floats(self, weight):
        return np.zeros(weight.shape, np.float32)


def hollow_backend(model, device, kv_dtype=None, quantization=None, offload_bytes=0):
    dtype, pages = device.dtype_name, (8,) * len(model.layout.groups)
    settings = Settings(dtype, kv_dtype or dtype, pages, _ROWS, _ROWS, 1)
    weights = Hollow(open_weights(model, quantization, dummy=True))
    ranks = SimpleNamespace(
        sum=lambda rows: None, join=lambda rows, widths: rows.new_empty(len(rows), sum(widths))
    )
    program = Program(model.graph, model.layout, weights, settings, ranks)
    return TritonBackend(program, device, 64, offload_bytes)


def idle(backend, counts):
    return [DummySegment(0, [0] * n, [[0] * max(2, n)] * len(backend.pools), 1) for n in counts]


def compile_model(model, arch, dtype, **options):
    """The kernels of a long prompt's step and of a decode step."""
    backend = hollow_backend(model, Compiler(dtype, arch), **options)
    backend.launch(idle(backend, [_ROWS - 1, 1]))
    backend.launch(idle(backend, [1] * 3))
    return backend.device.cubins()


def _inspect(compiled, settings):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Cubin(
        compiled.name,
        settings,
        registers,
        stack,
        compiled.metadata.shared,
        getattr(compiled.metadata, "tmem_size", None) or 0,
        "wgmma.mma_async" in compiled.asm["ptx"],
    )

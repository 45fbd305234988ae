"""All that differs between a card and Triton's interpreter, which stands in for one on the CPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.errors import StartError
from kvrelay.graph.floats import Array
from kvrelay.kernels.cuda.tiles import tiles_for
from kvrelay.kernels.memory import allocate

GIB = 1 << 30
COMPILER_OPTIONS = {"enable_fp_fusion": True}  # its default depends on Triton's version
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister


class Device:
    """The interpreter. Work is done by the time that its call returns."""

    def __init__(
        self, dtype: str, where: str = "cpu", arch: int = 90, processors: int = 4, index: int = 0
    ) -> None:
        self.dtype_name = dtype
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.where = torch.device(where)
        self.index = index
        self.processors = processors
        self.tiles = tiles_for(arch, dtype)
        self.has_fp8 = arch >= 89
        self.precision = "ieee" if dtype == "float32" else "tf32"  # of products of float32 tiles

    def enter(self) -> None:
        """To be called first on every thread that uses the device."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
        with np.errstate(all="ignore"):  # as on a card, lanes that are masked off may hold anything
            kernel[grid](*args, **settings, **COMPILER_OPTIONS)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.where)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.where)

    def constant(self, values: Array, dtype: torch.dtype | None = None) -> Tensor:
        """Waits for the copy, so it is not for use in a step."""
        return torch.tensor(values).to(self.where, dtype).contiguous()

    def pinned(self, host: Tensor) -> Tensor:
        """A copy that the device can read while the host goes on."""
        return host

    def mapped(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Host memory that kernels can read in place. It lasts as long as the process."""
        memory = torch.from_numpy(allocate(math.prod(shape) * dtype.itemsize))
        return memory.view(dtype).view(shape)

    def upload(self, values: Array) -> Tensor:
        return self.pinned(torch.from_numpy(values)).to(self.where, non_blocking=True)

    def download(self, values: Tensor) -> Tensor:
        """The result may be read once a later mark has been waited for."""
        return values.to("cpu", non_blocking=True, copy=True)

    def mark(self) -> Callable[[], None]:
        """Returns a call that waits for all that this thread has launched until now."""
        return lambda: None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """What is launched within does not queue behind the steps, and has ended afterwards."""
        yield

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a call that repeats a step. Its result is valid until the next such call."""
        return step

    def free_and_total_bytes(self) -> tuple[float, float]:
        return math.inf, math.inf

    @contextmanager
    def room_for(self, what: str, size_bytes: int, *, exact: bool = False) -> Iterator[None]:
        """Turns a lack of memory into an error for the user. An exact size is checked first."""
        free_bytes, total_bytes = self.free_and_total_bytes()
        lack = StartError(
            f"Out of GPU memory: {what} need about {size_bytes / GIB:.1f} GiB, and "
            f"{free_bytes / GIB:.1f} of the card's {total_bytes / GIB:.1f} GiB were free. Stop "
            "other users of the card, or lower --gpu-memory-utilization, --kv-cache-tokens or "
            "--max-num-batched-tokens. `kvrelay plan` shows what fits."
        )
        if exact and size_bytes > free_bytes:
            raise lack
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise lack from error


class CudaDevice(Device):
    """Steps run on the card's default stream, which all threads share."""

    _locked: list[Tensor] = []  # noqa: RUF012  (never unmapped while the driver holds their pages)

    def __init__(self, dtype: str, index: int = 0) -> None:
        gpu = torch.cuda.get_device_properties(index)
        arch = 10 * gpu.major + gpu.minor
        super().__init__(dtype, f"cuda:{index}", arch, gpu.multi_processor_count, index)
        self.enter()
        self._side_stream: Any = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._graph_memory = torch.cuda.graph_pool_handle()

    def enter(self) -> None:
        torch.cuda.set_device(self.index)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
        kernel[grid](*args, **settings, **COMPILER_OPTIONS)

    def pinned(self, host: Tensor) -> Tensor:
        return host.pin_memory()  # torch does not reuse it before the copies from it have ended

    def mapped(self, *shape: int, dtype: torch.dtype) -> Tensor:
        # Not pin_memory, which rounds each size up to a power of two.
        host = super().mapped(*shape, dtype=dtype)
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        status = runtime.cudaHostRegister(host.data_ptr(), host.nbytes, _PORTABLE_AND_MAPPED)
        if status != runtime.cudaError.success:
            locked = sum(tensor.nbytes for tensor in self._locked)
            raise StartError(
                f"CUDA could not pin {host.nbytes / GIB:.1f} GiB of host memory, after "
                f"{locked / GIB:.1f} GiB: {runtime.cudaGetErrorString(status)}."
            )
        self._locked.append(host)
        return host

    def mark(self) -> Callable[[], None]:
        event: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record()
        return event.synchronize  # type: ignore[no-any-return]

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.enter()
        with torch.cuda.stream(self._side_stream):
            yield
            self.mark()()

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        step()  # compiles and loads its kernels, which a capture must not do
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def free_and_total_bytes(self) -> tuple[float, float]:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.index)

"""All that differs between a GPU and Triton's interpreter, which stands in for one on the CPU."""

import functools
import inspect
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from kvrelay.errors import StartError
from kvrelay.graph.floats import Array
from kvrelay.kernels.cuda.tiles import TileConfig
from kvrelay.kernels.memory import allocate

GIB = 1 << 30
COMPILER_OPTIONS = {"enable_fp_fusion": True}  # Its default depends on Triton's version.
_FIRST_ARCH_WITH_FP8 = 89
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister
_CACHE_FLUSH_BYTES = 256 << 20  # twice the largest L2 cache
_HEAD_START_CYCLES = 2_000_000  # about a millisecond

TilePicker = Callable[[str, Sequence[TileConfig]], TileConfig]


class OutOfGpuMemoryError(StartError):
    """What a start needs does not fit in the GPU's free memory."""


@functools.cache
def _parameter_names(function: Callable[..., None]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _launch(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    # Triton hands the arguments down through several calls, which is slower by name than by
    # position. What stays in `arguments` is options for the compiler, such as num_warps.
    positional = tuple(map(arguments.pop, _parameter_names(kernel.fn)))
    # kernel[grid](...) only wraps this call, and would copy the arguments once more.
    kernel.run(*positional, grid=grid, warmup=False, **arguments, **COMPILER_OPTIONS)


class Device:
    """Allocates tensors and launches kernels.

    This base class is Triton's interpreter, whose work is done by the time that a call returns.
    """

    def __init__(
        self,
        dtype: str,
        torch_device: str = "cpu",
        arch: int = 90,
        sm_count: int = 4,
        index: int = 0,
    ) -> None:
        self.dtype_name = dtype
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.torch_device = torch.device(torch_device)
        self.name = "Triton's interpreter"
        self.index = index
        self.arch = arch
        self.sm_count = sm_count
        self.has_fp8 = arch >= _FIRST_ARCH_WITH_FP8
        self.dot_precision = "ieee" if dtype == "float32" else "tf32"  # for float32 operands
        self.tuned_tiles: dict[str, TileConfig] = {}  # by kind
        self._tile_picker: TilePicker | None = None

    def enter(self) -> None:
        """Makes this the calling thread's device. Every thread that uses it calls this first."""

    def tile(self, kind: str, candidates: Sequence[TileConfig]) -> TileConfig:
        """Returns the tile to launch with. Every candidate must give the same bits.

        `kind` names the kernel and all that its best tile depends on. The first is the default.
        """
        if self._tile_picker is not None:
            return self._tile_picker(kind, candidates)
        tuned = self.tuned_tiles.get(kind)
        return tuned if tuned is not None and tuned in candidates else candidates[0]

    @contextmanager
    def picking_tiles(self, picker: TilePicker) -> Iterator[None]:
        """Lets `picker` answer each call of `tile`, in place of the tuned tiles."""
        self._tile_picker = picker
        try:
            yield
        finally:
            self._tile_picker = None

    def start_timer(self) -> Callable[[], float]:
        """Returns a call that waits, and gives the device's seconds for the launches since."""
        started_s = time.perf_counter()
        return lambda: time.perf_counter() - started_s

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        """Launches a Triton kernel. It takes the kernel's arguments only by name."""
        # As on a GPU, lanes that are masked off may hold anything, so NumPy must not warn of them.
        with np.errstate(all="ignore"):
            _launch(kernel, grid, arguments)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.torch_device)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.torch_device)

    def constant(self, values: Array, dtype: torch.dtype | None = None) -> Tensor:
        """Copies values to the device and waits for the copy, so it is not for use in a step."""
        return torch.tensor(values).to(self.torch_device, dtype).contiguous()

    def pinned(self, host: Tensor) -> Tensor:
        """Returns the values in host memory that the device can read while the host goes on."""
        return host

    def mapped(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Allocates host memory that kernels can read in place. It lasts as long as the process."""
        memory = torch.from_numpy(allocate(math.prod(shape) * dtype.itemsize))
        return memory.view(dtype).view(shape)

    def upload(self, values: Array) -> Tensor:
        """Starts a copy to the device, which later launches can read."""
        return self.pinned(torch.from_numpy(values)).to(self.torch_device, non_blocking=True)

    def download(self, values: Tensor) -> Tensor:
        """Starts a copy to the host, which may be read once a later event has been waited for."""
        return values.to("cpu", non_blocking=True, copy=True)

    def record_event(self) -> Callable[[], None]:
        """Records an event, and returns a call that waits for all that was launched before it."""
        return lambda: None

    def synchronize(self) -> None:
        """Waits for all that this thread has launched."""
        wait = self.record_event()
        wait()

    @contextmanager
    def side_stream(self, name: str = "") -> Iterator[None]:
        """Launches on a side stream, and then waits. It queues behind no step and no other name."""
        yield

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a call that replays a step. Its result is valid until the next replay."""
        return step

    def free_and_total_bytes(self) -> tuple[float, float]:
        return math.inf, math.inf

    @contextmanager
    def room_for(self, what: str, size_bytes: int, *, exact: bool = False) -> Iterator[None]:
        """Turns a lack of memory into an error for the user. An exact size is checked first."""
        free_bytes, total_bytes = self.free_and_total_bytes()
        out_of_memory = OutOfGpuMemoryError(
            f"Out of GPU memory: {what} need about {size_bytes / GIB:.1f} GiB, and "
            f"{free_bytes / GIB:.1f} of the GPU's {total_bytes / GIB:.1f} GiB were free. Stop "
            "other users of the GPU, or lower --gpu-memory-utilization, --kv-cache-tokens or "
            "--max-num-batched-tokens. `kvrelay plan` shows what fits."
        )
        if exact and size_bytes > free_bytes:
            raise out_of_memory
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise out_of_memory from error


class CudaDevice(Device):
    """A GPU. Steps run on its default stream, which all threads share."""

    # Memory must not be unmapped while the driver holds its pages, so these are kept for good.
    _registered: ClassVar[list[Tensor]] = []

    def __init__(self, dtype: str, index: int = 0) -> None:
        properties = torch.cuda.get_device_properties(index)
        super().__init__(
            dtype,
            torch_device=f"cuda:{index}",
            arch=10 * properties.major + properties.minor,
            sm_count=properties.multi_processor_count,
            index=index,
        )
        self.name = properties.name
        self.enter()
        self._side_streams: dict[str, Any] = defaultdict(torch.cuda.Stream)
        self._graph_pool = torch.cuda.graph_pool_handle()

    def enter(self) -> None:
        torch.cuda.set_device(self.index)

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        _launch(kernel, grid, arguments)

    def start_timer(self) -> Callable[[], float]:
        # In a model's step, the layers between have pushed a layer's data out of the L2 cache.
        self.zeros(_CACHE_FLUSH_BYTES, dtype=torch.uint8)
        # The GPU spins while the host queues the launches, so that their cost is not timed.
        torch.cuda._sleep(_HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
        start: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        end: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        start.record()

        def stop() -> float:
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        return stop

    def pinned(self, host: Tensor) -> Tensor:
        return host.pin_memory()  # torch does not reuse it before the copies from it have ended.

    def mapped(self, *shape: int, dtype: torch.dtype) -> Tensor:
        # This avoids pin_memory, which rounds each size up to a power of two.
        host = super().mapped(*shape, dtype=dtype)
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        status = runtime.cudaHostRegister(host.data_ptr(), host.nbytes, _PORTABLE_AND_MAPPED)
        if status != runtime.cudaError.success:
            registered_bytes = sum(tensor.nbytes for tensor in self._registered)
            raise StartError(
                f"CUDA could not pin {host.nbytes / GIB:.1f} GiB of host memory, after "
                f"{registered_bytes / GIB:.1f} GiB: {runtime.cudaGetErrorString(status)}."
            )
        self._registered.append(host)
        return host

    def record_event(self) -> Callable[[], None]:
        event: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record()
        return event.synchronize  # type: ignore[no-any-return]

    @contextmanager
    def side_stream(self, name: str = "") -> Iterator[None]:
        self.enter()
        with torch.cuda.stream(self._side_streams[name]):
            yield
            self.synchronize()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        step()  # The first run compiles and loads the kernels, which a capture must not do.
        cuda_graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(cuda_graph, self._graph_pool, capture_error_mode="thread_local"):
            result = step()

        def replay() -> Tensor:
            cuda_graph.replay()
            return result

        return replay

    def free_and_total_bytes(self) -> tuple[float, float]:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.index)

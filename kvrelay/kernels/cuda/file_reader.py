"""Moves bytes from files to the device. Threads read them into a few pinned buffers, in turn."""

import itertools
import mmap
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph.floats import Array
from kvrelay.graph.packing import file_shrank, file_unreadable
from kvrelay.kernels.cuda.device import Device

BUFFER_BYTES = 32 << 20
BUFFERS = 3
# Threads mostly wait for the disk, so there are this many whatever the number of cores.
THREADS = 8
_TASK_BYTES = 4 << 20  # A thread reads about this much at once.
_MAX_SPAN_BYTES = 8 << 20  # of what a thread maps at once
# If the page cache holds a file in huge pages, a mapping that is aligned to them takes few faults.
_HUGE_PAGE_BYTES = 2 << 20


class Read(NamedTuple):
    """Evenly spaced lines of a file, which go into a buffer with no gaps between them."""

    path: Path
    start: int  # in the file
    lines: int
    line_bytes: int
    line_stride: int
    target: int  # the offset in the buffer

    @property
    def size_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def span_bytes(self) -> int:
        """The distance from its first byte in the file to just past its last."""
        return (self.lines - 1) * self.line_stride + self.line_bytes


class Batch(Protocol):
    """What fills one buffer."""

    @property
    def reads(self) -> Sequence[Read]: ...

    @property
    def size_bytes(self) -> int: ...


_Batch = TypeVar("_Batch", bound=Batch)


@dataclass
class _Buffer:
    memory: Tensor
    wait_for_copy: Callable[[], None] = lambda: None  # of its last contents, to the device


class FileReader:
    """Holds the pinned buffers. Each is allocated when it is first needed."""

    def __init__(self, device: Device, buffer_bytes: int = BUFFER_BYTES) -> None:
        self.buffer_bytes = buffer_bytes
        self._device = device
        self._buffers = itertools.cycle(self._new_buffer() for _ in range(BUFFERS))

    def stream(self, batches: Iterable[_Batch]) -> Generator[tuple[_Batch, Tensor], None, None]:
        """Yields each batch with its bytes on the device, while later ones are being read.

        Launch all that reads a batch's bytes before asking for the next batch.
        """
        threads = ThreadPoolExecutor(THREADS, thread_name_prefix="weight-reader")
        filling: deque[tuple[_Batch, _Buffer, list[Future[None]]]] = deque()

        def upload_oldest() -> tuple[_Batch, Tensor]:
            batch, buffer, tasks = filling.popleft()
            for task in tasks:
                task.result()
            filled = buffer.memory[: batch.size_bytes]
            on_device = filled.to(self._device.torch_device, non_blocking=True)
            buffer.wait_for_copy = self._device.record_event()
            return batch, on_device

        try:
            for batch in batches:
                buffer = next(self._buffers)
                buffer.wait_for_copy()
                memory = buffer.memory.numpy()
                tasks = [threads.submit(_read_all, reads, memory) for reads in _tasks(batch.reads)]
                filling.append((batch, buffer, tasks))
                # One buffer is left out, so that its copy has time to end before it is waited for.
                if len(filling) == BUFFERS - 1:
                    yield upload_oldest()
            while filling:
                yield upload_oldest()
        finally:
            threads.shutdown(cancel_futures=True)

    def _new_buffer(self) -> _Buffer:
        return _Buffer(self._device.pinned(torch.empty(self.buffer_bytes, dtype=torch.uint8)))


def _tasks(reads: Iterable[Read]) -> Iterator[list[Read]]:
    """Splits large reads and gathers small ones, so that each task is worth a thread's while."""
    task: list[Read] = []
    task_bytes = 0
    for read in reads:
        for part in _parts(read):
            task.append(part)
            task_bytes += part.size_bytes
            if task_bytes >= _TASK_BYTES:
                yield task
                task = []
                task_bytes = 0
    if task:
        yield task


def _parts(read: Read) -> Iterator[Read]:
    most_lines = max(1, min(_TASK_BYTES // read.line_bytes, _MAX_SPAN_BYTES // read.line_stride))
    if read.lines <= most_lines:
        yield read
        return
    for first in range(0, read.lines, most_lines):
        yield read._replace(
            start=read.start + first * read.line_stride,
            lines=min(most_lines, read.lines - first),
            target=read.target + first * read.line_bytes,
        )


def _read_all(reads: Iterable[Read], memory: Array) -> None:
    for path, of_one_file in itertools.groupby(reads, lambda read: read.path):
        try:
            with path.open("rb", buffering=0) as file:
                for read in of_one_file:
                    target = memory[read.target : read.target + read.size_bytes]
                    has_gaps = read.span_bytes > read.size_bytes
                    copy = _copy_lines if has_gaps else _copy_run
                    copy(file.fileno(), read, target)
        except OSError as error:
            raise file_unreadable(path, error) from None


def _copy_run(descriptor: int, read: Read, target: Array) -> None:
    done = 0
    while done < len(target):
        count = os.preadv(descriptor, [target[done:].data], read.start + done)
        if count == 0:
            raise file_shrank(read.path)
        done += count


def _copy_lines(descriptor: int, read: Read, target: Array) -> None:
    """Copies from a mapping. A read would copy the gaps too, which hold the other ranks' bytes."""
    file_bytes = os.fstat(descriptor).st_size
    end = read.start + read.span_bytes
    if end > file_bytes:
        raise file_shrank(read.path)
    lead_bytes = read.start % _HUGE_PAGE_BYTES
    offset = read.start - lead_bytes
    aligned_end = min(file_bytes, end + -end % _HUGE_PAGE_BYTES)
    line = np.dtype((np.void, read.line_bytes))
    with mmap.mmap(descriptor, aligned_end - offset, prot=mmap.PROT_READ, offset=offset) as mapping:
        target.view(line)[:] = np.ndarray(read.lines, line, mapping, lead_bytes, read.line_stride)

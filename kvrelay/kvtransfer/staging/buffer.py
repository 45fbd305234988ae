"""One rank's staging buffer, and the copies between it and the KV pools on the GPU."""

import math
import mmap
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.errors import StartError
from kvrelay.kernels.cuda import staging_sizes
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.memory import host_pool
from kvrelay.kvtransfer.reshard import Heads
from kvrelay.kvtransfer.staging.fragments import WORD_BYTES, Fragment

_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_PORTABLE = 1  # a flag of cudaHostRegister
_NULL_PAGE = 0


class StagingBuffer:
    """Slots of pinned host memory, each of which holds one fragment at a time.

    A copy takes three launches however many pages it has: the upload of their numbers, one kernel
    that packs or unpacks them on the GPU, and one transfer over PCIe. Copies run in order, on a
    thread of their own and on the side stream, so they wait for no step. None needs to: a page is
    sent only after the step that wrote it, and granted only after the last step that used it.
    """

    def __init__(
        self, device: Device, kv_pools: Sequence[Tensor], groups: Sequence[Heads], *, shared: bool
    ) -> None:
        """Each of `kv_pools` is [page, byte]. A buffer that is `shared` can be fenced."""
        self._device = device
        self._kv_pools = [
            _as_words(pool, heads.size_bytes) for pool, heads in zip(kv_pools, groups, strict=True)
        ]
        largest_pool_bytes = max(pool.nbytes for pool in kv_pools)
        slot_bytes = min(staging_sizes.STAGING_SLOT_BYTES, largest_pool_bytes)
        slot_bytes += -slot_bytes % mmap.PAGESIZE
        # To NIXL, the buffer is a host pool whose pages are the slots.
        self.pool = host_pool(slot_bytes, staging_sizes.STAGING_SLOTS, shared=shared)
        self._slots = torch.from_numpy(self.pool.memory)
        self._thread = ThreadPoolExecutor(1, "kv-staging", initializer=device.enter)
        device.enter()
        if device.torch_device.type == "cuda":
            _pin(self._slots)
        with device.room_for("the copies of KV to and from the host", slot_bytes):
            with device.side_stream():
                self._packed = device.empty(slot_bytes, dtype=torch.uint8)
            self._warm_up()

    def gather(self, slot: int, fragment: Fragment) -> Future[None]:
        """Copies a fragment from the pool to a slot."""
        return self._thread.submit(self._gather, slot, fragment)

    def scatter(self, slot: int, fragment: Fragment) -> Future[None]:
        """Copies a fragment from a slot to the pool."""
        return self._thread.submit(self._scatter, slot, fragment)

    def _gather(self, slot: int, fragment: Fragment) -> None:
        in_pool, packed, in_slot = self._views(slot, fragment)
        with self._device.side_stream():
            torch.index_select(in_pool, 0, self._upload_pages(fragment), out=packed)
            in_slot.copy_(packed, non_blocking=True)

    def _scatter(self, slot: int, fragment: Fragment) -> None:
        in_pool, packed, in_slot = self._views(slot, fragment)
        with self._device.side_stream():
            packed.copy_(in_slot, non_blocking=True)
            in_pool.index_copy_(0, self._upload_pages(fragment), packed)

    def _views(self, slot: int, fragment: Fragment) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the fragment's range of all pages, and room for it on the GPU and in the slot."""
        pool = self._kv_pools[fragment.group]
        words = fragment.head_bytes // pool.itemsize
        in_pool = pool.narrow(2, fragment.offset // pool.itemsize, words)
        shape = (len(fragment.pages), pool.shape[1], words)
        size_bytes = math.prod(shape) * pool.itemsize
        packed = self._packed[:size_bytes].view(pool.dtype).view(shape)
        in_slot = self._slots[slot, :size_bytes].view(pool.dtype).view(shape)
        return in_pool, packed, in_slot

    def _upload_pages(self, fragment: Fragment) -> Tensor:
        return self._device.upload(np.array(fragment.pages, np.int64))

    def _warm_up(self) -> None:
        """Copies a word of each null page out and back, so that a failure shows at the start."""
        self._device.synchronize()
        for group, pool in enumerate(self._kv_pools):
            fragment = Fragment(group, (_NULL_PAGE,), offset=0, head_bytes=pool.itemsize)
            self.gather(0, fragment).result()
            self.scatter(0, fragment).result()


def _as_words(pool: Tensor, head_bytes: int) -> Tensor:
    """Views a pool as [page, head, word], since torch copies one element with each thread."""
    word_bytes = math.gcd(head_bytes, WORD_BYTES)
    return pool.view(_WORD_TYPES[word_bytes]).view(len(pool), -1, head_bytes // word_bytes)


def _pin(memory: Tensor) -> None:
    """Pins memory that exists already. torch's own pinned memory is in no memfd."""
    runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    status = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)
    if status != runtime.cudaError.success:
        raise StartError(
            f"CUDA could not pin {memory.nbytes >> 20} MiB of host memory for KV handoffs: "
            f"{runtime.cudaGetErrorString(status)}. "
            "Serving with --colocated does not need it."
        )

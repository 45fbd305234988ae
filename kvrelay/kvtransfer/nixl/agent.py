"""A NIXL agent over UCX, and the memory that it is told about."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.errors import StartError
from kvrelay.kernels.memory import Pool
from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.bindings import load_bindings

_PROGRESS_SLEEP_US = 100_000  # traffic wakes the thread; with NIXL's default of 0 it spins
_ECHO_POLL_S = 0.005


@dataclass(frozen=True)
class Region:
    """The memory of one page pool."""

    address: int
    page_bytes: int
    pages: int
    gpu: int | None = None  # None: host memory

    @classmethod
    def of(cls, pool: Pool) -> "Region":
        return cls(pool.address, pool.page_bytes, pool.pages, pool.gpu)

    @property
    def size_bytes(self) -> int:
        return self.page_bytes * self.pages


@dataclass(frozen=True)
class RemoteEndpoint:
    """All that is needed to write into one rank's pools."""

    name: str
    metadata: bytes
    regions: tuple[Region, ...]


class Agent:
    """Not to be used from two threads at once."""

    def __init__(self, name: str, regions: Sequence[Region], *, loopback: bool) -> None:
        ucx.configure(loopback=loopback)
        self._name = name
        self.nixl: Any = load_bindings()
        try:
            config = self.nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, _PROGRESS_SLEEP_US
            config.useListenThread = False
            self.native: Any = self.nixl.nixlAgent(name, config)
            self._backend = self.native.createBackend("UCX", {})
            if regions:
                self.register(regions)
        except Exception as error:
            raise StartError(
                f"NIXL could not start: {type(error).__name__}: {error}. "
                f"{ucx.advice_for_failed_start()} "
                "Colocated serving (--prefill-workers 0) does not need it."
            ) from error

    def register(self, regions: Sequence[Region]) -> None:
        self.native.registerMem(self._extents(regions), [self._backend])

    def deregister(self, regions: Sequence[Region]) -> None:
        """Stops no write: bytes that are on their way still land."""
        self.native.deregisterMem(self._extents(regions), [self._backend])

    def hears_itself(self, timeout_s: float) -> bool:
        """Whether a message from this agent to itself arrives, as those of its peers must."""
        self.native.genNotif(self._name, b"echo", [])
        # Polls are counted, so that time in which this process was suspended is not.
        for _ in range(round(timeout_s / _ECHO_POLL_S)):
            if self.native.getNotifs({}, []):
                return True
            time.sleep(_ECHO_POLL_S)
        return False

    def endpoint(self, regions: Sequence[Region]) -> RemoteEndpoint:
        return RemoteEndpoint(self._name, self.native.getLocalMD(), tuple(regions))

    def segment(self, regions: Sequence[Region]) -> Any:
        """The kind of memory, which is the same for all of a worker's pools."""
        return self.nixl.DRAM_SEG if regions[0].gpu is None else self.nixl.VRAM_SEG

    def _extents(self, regions: Sequence[Region]) -> Any:
        extents = [(region.address, region.size_bytes, region.gpu or 0, "") for region in regions]
        return self.nixl.nixlRegDList(self.segment(regions), extents)

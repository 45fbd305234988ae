"""Loads NIXL, and wraps its agent and the descriptions of the memory that is registered."""

import functools
import importlib.machinery
import importlib.util
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.errors import StartError
from kvrelay.kernels.memory import Pool
from kvrelay.kvtransfer.nixl import ucx

_BUILDS = ("nixl_cu13", "nixl_cu12")
# With NIXL's default of 0, its progress thread spins on a whole core. Traffic wakes the thread, so
# a long sleep delays no transfer.
_PROGRESS_SLEEP_US = 100_000
_ECHO_POLL_S = 0.005


@dataclass(frozen=True)
class Region:
    """Where one page pool lies in a process's address space."""

    address: int
    page_bytes: int
    pages: int
    gpu: int | None = None  # None for host memory

    @classmethod
    def of(cls, pool: Pool) -> "Region":
        return cls(pool.address, pool.page_bytes, pool.pages, pool.gpu)

    @property
    def size_bytes(self) -> int:
        return self.page_bytes * self.pages

    @property
    def device_id(self) -> int:
        """The device's number as NIXL wants it, which is 0 for host memory."""
        return self.gpu or 0

    def page_address(self, page: int) -> int:
        return self.address + page * self.page_bytes


@dataclass(frozen=True)
class RemoteEndpoint:
    """Everything that a writer needs in order to write into one rank's pools."""

    name: str  # of that rank's agent
    metadata: bytes  # NIXL's own description of the agent and its registered memory
    regions: tuple[Region, ...]  # by cache group


class Agent:
    """One party to NIXL's transfers. It has no lock, so only one thread may use it at a time."""

    def __init__(self, name: str, regions: Sequence[Region], *, loopback: bool) -> None:
        ucx.configure(loopback=loopback)
        self._name = name
        self.nixl: Any = load_bindings()  # the native module
        try:
            config = self.nixl.nixlAgentConfig()
            config.useProgThread = True
            config.pthrDelay = _PROGRESS_SLEEP_US
            config.useListenThread = False
            self.native: Any = self.nixl.nixlAgent(name, config)
            self._backend = self.native.createBackend("UCX", {})
            if regions:
                self.register(regions)
        except Exception as error:
            raise StartError(
                f"NIXL could not start: {type(error).__name__}: {error}. "
                f"{ucx.advice_for_failed_start()} "
                "Serving with --colocated does not need it."
            ) from error

    def register(self, regions: Sequence[Region]) -> None:
        self.native.registerMem(self._registration_list(regions), [self._backend])

    def deregister(self, regions: Sequence[Region]) -> None:
        """Makes NIXL forget the regions. This stops no write: bytes on their way still land."""
        self.native.deregisterMem(self._registration_list(regions), [self._backend])

    def can_receive(self, timeout_s: float) -> bool:
        """Returns whether a message that this agent sends to itself arrives.

        The message takes the same queue as those of other agents on this host.
        """
        self.native.genNotif(self._name, b"echo", [])
        # Counting polls, and not seconds, leaves out any time in which this process was suspended.
        for _ in range(round(timeout_s / _ECHO_POLL_S)):
            if self.native.getNotifs({}, []):
                return True
            time.sleep(_ECHO_POLL_S)
        return False

    def endpoint(self, regions: Sequence[Region]) -> RemoteEndpoint:
        """Describes registered regions for a writer in another process."""
        return RemoteEndpoint(self._name, self.native.getLocalMD(), tuple(regions))

    def memory_type(self, regions: Sequence[Region]) -> Any:
        """Returns NIXL's constant for host or GPU memory. The regions are all of one type."""
        on_gpu = regions[0].gpu is not None
        return self.nixl.VRAM_SEG if on_gpu else self.nixl.DRAM_SEG

    def _registration_list(self, regions: Sequence[Region]) -> Any:
        extents = [(region.address, region.size_bytes, region.device_id, "") for region in regions]
        return self.nixl.nixlRegDList(self.memory_type(regions), extents)


def usable_builds() -> list[str]:
    """Returns the NIXL packages that this process can use, in the order in which to try them."""
    torch = sys.modules.get("torch")
    cuda_version = torch.version.cuda if torch else None
    if not cuda_version:
        return list(_BUILDS)  # Either build can move host memory.
    cuda_major = cuda_version.partition(".")[0]
    return [f"nixl_cu{cuda_major}"]


@functools.cache
def load_bindings() -> Any:
    """Returns the native module of the first usable build that loads.

    NIXL's Python packages are passed over, because they spend seconds importing torch.
    """
    failures = []
    for package in usable_builds():
        try:
            return _load_native_module(package)
        except ImportError as error:
            failures.append(f"{package.replace('_', '-')}: {error}")
    raise StartError(f"NIXL could not be imported ({'; '.join(failures)}).")


def _load_native_module(package: str) -> Any:
    """Imports the package's `_bindings` without running its `__init__.py`."""
    name = f"{package}._bindings"
    if name in sys.modules:
        return sys.modules[name]
    package_spec = importlib.util.find_spec(package)
    if package_spec is None:
        raise ImportError("it is not installed")
    spec = importlib.machinery.PathFinder.find_spec(name, package_spec.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise ImportError("it is not installed")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module
    return module

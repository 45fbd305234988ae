"""The memory that a worker shows to NIXL."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.kernels.memory import Pool
from kvrelay.kvtransfer.nixl.agent import Agent, Region

OnPages = Callable[[Sequence[PageRef]], None]


def nothing_to_do(slots: Sequence[PageRef]) -> None:
    pass


@dataclass(frozen=True)
class RegisteredMemory:
    """The pools themselves, or stand-ins that pages must be copied to and from."""

    pools: Sequence[Pool]
    before_write: OnPages = nothing_to_do  # on the thread that writes
    after_commit: OnPages = nothing_to_do


def why_unregistrable(name: str, pools: Sequence[Pool], *, loopback: bool) -> str:
    """Empty if UCX takes these pools. Only a try tells: its build and its settings both count."""
    agent, regions = Agent(f"{name}-probe", [], loopback=loopback), list(map(Region.of, pools))
    try:
        agent.register(regions)
    except Exception as error:  # the bindings' errors share no base class
        return f"{type(error).__name__}: {error}"
    agent.deregister(regions)
    return ""

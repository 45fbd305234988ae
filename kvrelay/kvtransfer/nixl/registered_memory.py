"""The memory that a worker registers with NIXL."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.kernels.memory import Pool
from kvrelay.kvtransfer.nixl.agent import Agent, Region

PageHook = Callable[[Sequence[PageRef]], None]


def _do_nothing(pages: Sequence[PageRef]) -> None:
    pass


@dataclass(frozen=True)
class RegisteredMemory:
    """The pools that transfers read and write.

    They are usually the KV pools themselves. If they are mirrors of those, as in `staging`, the two
    hooks copy pages to and from the mirrors.
    """

    pools: Sequence[Pool]
    before_write: PageHook = _do_nothing  # gets the pages to send, on the thread that writes
    after_commit: PageHook = _do_nothing  # gets the pages that a handoff has received


def why_unregistrable(name: str, pools: Sequence[Pool], *, loopback: bool) -> str:
    """Returns why UCX refuses to register these pools, or "" if it takes them.

    The only way to know is to try, because the answer depends on UCX's build and its settings.
    """
    agent = Agent(f"{name}-probe", [], loopback=loopback)
    regions = [Region.of(pool) for pool in pools]
    try:
        agent.register(regions)
    except Exception as error:  # NIXL's errors share no base class.
        return f"{type(error).__name__}: {error}"
    agent.deregister(regions)
    return ""

"""Puts a worker's tiers behind its pool."""

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.tiers.disk_tier import DiskTier
from kvrelay.tiers.host import HostTier
from kvrelay.tiers.io import CopyIo, DiskIo
from kvrelay.tiers.sizes import TierSizes


class Tiers:
    """The host tier and the disk tier, of which a worker may have either or both."""

    def __init__(
        self, cache: KvCache, sizes: TierSizes, copier: CopyIo, disk_io: DiskIo | None = None
    ) -> None:
        self.host = HostTier(cache, sizes, copier) if sizes.host_cells else None
        self.disk = DiskTier(cache, sizes, copier, disk_io, self.host) if disk_io else None
        self._tiers = [tier for tier in (self.host, self.disk) if tier]
        cache.loads.sources[:0] = self._tiers

    def advance(self) -> None:
        """Starts the stores that are due.

        It must be called after each step, before anything allocates: a sequence may no longer hold
        the windowed pages and the snapshot that its step has filled.
        """
        for tier in self._tiers:
            tier.advance()

    def tick(self, now_s: float) -> None:
        """Starts the stores that have gathered, and gives up on what the disk is late with.

        That may let waiting sequences go on.
        """
        for tier in self._tiers:
            tier.tick(now_s)
        self.advance()

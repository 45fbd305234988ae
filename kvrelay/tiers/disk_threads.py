"""Runs one rank's blocking store on threads, between the disk and the bounce buffers."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kvrelay.engine.cache.pages import PageKey
from kvrelay.tiers.disk.store import DiskStore
from kvrelay.tiers.io import BufferedPage, DiskNews
from kvrelay.tiers.memory import CellMemory
from kvrelay.tiers.sizes import READ_BUFFERS

_READS_AT_ONCE = 4  # A device reaches its speed only with several reads in its queue.


class DiskThreads:
    """Each method returns at once. Polls and reads do not queue behind writes, or each other."""

    def __init__(self, store: DiskStore, memory: CellMemory) -> None:
        self._store = store
        self._memory = memory
        self._poller = ThreadPoolExecutor(1, "kv-disk-polls")
        self._writer = ThreadPoolExecutor(1, "kv-disk-writes")
        self._batch_readers = ThreadPoolExecutor(READ_BUFFERS, "kv-disk-batches")
        self._page_readers = ThreadPoolExecutor(_READS_AT_ONCE, "kv-disk-reads")

    def poll(self) -> Future[DiskNews]:
        return self._poller.submit(self._poll)

    def read(self, pages: Sequence[BufferedPage]) -> Future[set[PageKey]]:
        return self._batch_readers.submit(self._read_batch, pages)

    def write(self, pages: Sequence[BufferedPage]) -> Future[set[PageKey]]:
        return self._writer.submit(self._write, pages)

    def touch(self, keys: Sequence[PageKey]) -> Future[None]:
        return self._writer.submit(self._store.touch, keys)

    def drop_all(self) -> Future[None]:
        return self._writer.submit(self._store.drop_all)

    def _poll(self) -> DiskNews:
        added, removed = self._store.changes()
        return DiskNews(added, removed, self._store.is_writable, self._store.failures)

    def _read_batch(self, pages: Sequence[BufferedPage]) -> set[PageKey]:
        shares = [pages[start::_READS_AT_ONCE] for start in range(_READS_AT_ONCE)]
        return set[PageKey]().union(*self._page_readers.map(self._read, filter(None, shares)))

    def _read(self, pages: Sequence[BufferedPage]) -> set[PageKey]:
        return {page.key for page in pages if self._store.read_into(page.key, self._view(page))}

    def _write(self, pages: Sequence[BufferedPage]) -> set[PageKey]:
        return self._store.write({page.key: self._view(page) for page in pages})

    def _view(self, page: BufferedPage) -> memoryview:
        return self._memory.buffer(page).data

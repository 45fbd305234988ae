"""The host memory and the disk, as the real tiers see them through CopyIo and DiskIo.

A copy, a read or a write touches its memory at some time between its call and its end, and they
end in any order that the interface allows.
"""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

from kvrelay.tiers.io import DiskNews
from kvrelay.tiers.sizes import READ_BUFFERS, WRITE_BUFFERS, TierSizes
from kvrelay.tiers.tiers import Tiers
from support.simulator.memory import as_seen_by, dropped_by, is_mixed, marks_of
from support.simulator.model import (
    RANKS,
    EarlyReuseError,
    ForeignReadError,
    LeakError,
    UnmarkedMixError,
)

_CELL_BYTES = 4096
DAMAGED = "damaged"
HUNG_PACE = 0.02


@dataclass(eq=False)
class Job:
    """One call of a tier. `work` returns the arguments of `on_end`."""

    work: object
    on_end: object
    pace: float
    reads: frozenset = frozenset()  # These are cells, and pages of the pool as (group, page).
    writes: frozenset = frozenset()
    result: tuple | None = None


class Folder:
    """One identity's pages on a disk. It outlives its workers, and several may share it."""

    def __init__(self, capacity):
        self.files = OrderedDict()  # This is keyed by (rank, key), the least recently used first.
        self.disks = []
        self._capacity = capacity

    def store(self, name, page):
        if self.files.get(name, DAMAGED) == DAMAGED:
            self.files[name] = page
            self._announce(name, is_present=True)
        if len(self.files) > self._capacity:
            self.remove(next(iter(self.files)))

    def remove(self, name):
        if self.files.pop(name, None):
            self._announce(name, is_present=False)

    def _announce(self, name, is_present):
        for disk in self.disks:
            disk.changes[name] = is_present


class Storage:
    """A worker's real tiers, the cells that they copy pages to, and their calls in flight."""

    def __init__(self, worker, folder):
        self.worker = worker
        self.world = worker.world
        rng = self.world.rng
        ranks = RANKS[worker.arithmetic]
        host_cells = rng.choice([0, 2, 12, 30, 30, 100])
        self.sizes = TierSizes(
            page_bytes=tuple(rng.choice([1, 1, 2]) * _CELL_BYTES for _ in self.world.groups),
            ranks=ranks,
            host_bytes=host_cells * _CELL_BYTES * ranks,
            disk_bytes=1 if folder else 0,
        )
        # With small batches, a load takes several reads.
        vars(self.sizes)["batch_cells"] = max(self.sizes.page_cells) * rng.choice([1, 3, 16])
        self.cells = {}  # Each has a page, and says which part of that page it is.
        self.jobs = []
        self.disk = Disk(self, folder) if folder else None
        self.tiers = Tiers(worker.scheduler.cache, self.sizes, self, self.disk)

    @property
    def is_busy(self):
        disk = self.tiers.disk
        return bool(self.jobs) or (disk is not None and disk.has_unsaved_pages)

    def moves(self):
        for job in self.jobs:
            if job.result is not None:
                yield 6, partial(self._end, job)
            elif not (self.disk and job in self.disk.ordered_jobs[1:]):
                yield job.pace, partial(self._work, job)

    def start(self, job):
        for other in self.jobs:
            if job.writes & (other.reads | other.writes) or job.reads & other.writes:
                raise EarlyReuseError(f"{self.worker.name} has two copies on the same memory")
        self.jobs.append(job)

    def pages_being_copied(self):
        places = (place for job in self.jobs for place in job.reads | job.writes)
        return {place for place in places if isinstance(place, tuple)}

    def mark_as_dropped(self):
        marked = {id(page): dropped_by(self.worker, page) for page, _ in self.cells.values()}
        self.cells = {cell: (marked[id(page)], part) for cell, (page, part) in self.cells.items()}
        files = self.disk.folder.files if self.disk else {}
        for name, page in files.items():
            if page != DAMAGED:
                files[name] = dropped_by(self.worker, page)

    def check_at_rest(self):
        if host := self.tiers.host:
            assert len(set(host.free_cells)) == len(host.free_cells)
            held_cells = host.held_bytes // self.sizes.ranks // self.sizes.cell_bytes
            is_pinned = any(page.pins for page in host._pages.values())
            if is_pinned or len(host.free_cells) + held_cells != self.sizes.host_cells:
                raise LeakError(f"{self.worker.name}'s host tier has lost cells")
        if disk := self.tiers.disk:
            for buffers, count in (
                (disk.read_buffers, READ_BUFFERS),
                (disk.write_buffers, WRITE_BUFFERS),
            ):
                assert len(set(buffers.free)) == len(buffers.free) == count

    def read_cells(self, cells):
        found = [self.cells.get(cell, (None, None)) for cell in cells]
        page, _ = found[0]
        if any(each is not page or part != index for index, (each, part) in enumerate(found)):
            raise ForeignReadError(f"{self.worker.name}'s cells {cells} do not hold one page")
        return page

    def write_cells(self, cells, page):
        self.cells.update((cell, (page, part)) for part, cell in enumerate(cells))

    # These two are CopyIo.

    def copy(self, copies, on_end, *, is_urgent):
        reads = frozenset(x for each in copies for x in _memory_of(each.group, each.source))
        writes = frozenset(x for each in copies for x in _memory_of(each.group, each.target))
        pace = self.world.rng.choice([6, 6, 6, 0.3])
        self.start(Job(partial(self._copy, copies), on_end, pace, reads, writes))

    def now_s(self):
        return self.world.now_s

    def _copy(self, copies):
        memory = self.worker.memory
        for group, source, target in copies:
            is_from_pool = isinstance(source, int)
            page = dict(memory[group, source] if is_from_pool else self.read_cells(source))
            if isinstance(target, int):
                memory[group, target] = page
            else:
                assert len(target) == self.sizes.page_cells[group]
                self.write_cells(target, page)
            direction = f"{self._tier_of(source)} to {self._tier_of(target)}"
            self.world.count_direction(direction, self.worker, [group])
        return ()

    def _tier_of(self, place):
        if isinstance(place, int):
            return "pool"
        return "host" if place[0] < self.sizes.host_cells else "disk"

    def _work(self, job):
        job.result = job.work()
        if self.disk and job in self.disk.ordered_jobs:
            self.disk.ordered_jobs.remove(job)

    def _end(self, job):
        self.jobs.remove(job)
        self.worker.handle(job.on_end, *job.result)


def _memory_of(group, place):
    return [(group, place)] if isinstance(place, int) else place


class Disk:
    """This is DiskIo. Each rank has its own file for a page."""

    def __init__(self, storage, folder):
        self.folder = folder
        self.changes = dict.fromkeys(folder.files, True)  # The next poll reports these.
        self.ordered_jobs = []  # These take effect in the order of their calls.
        self.is_writable = True
        self._storage = storage
        self._worker = storage.worker
        self._world = storage.world
        self._ranks = range(storage.sizes.ranks)
        folder.disks.append(self)

    def poll(self, on_end):
        self._start(self._poll, on_end)

    def read(self, pages, on_end):
        cells = frozenset(cell for page in pages for cell in page.cells)
        self._start(partial(self._read, pages), on_end, writes=cells)

    def write(self, pages, on_end):
        cells = frozenset(cell for page in pages for cell in page.cells)
        self.ordered_jobs.append(self._start(partial(self._write, pages), on_end, reads=cells))

    def touch(self, keys, on_end):
        self.ordered_jobs.append(self._start(partial(self._touch, keys), on_end))

    def drop_all(self, on_end):
        self.ordered_jobs.append(self._start(self._drop_all, on_end))

    def _start(self, work, on_end, **memory):
        job = Job(work, on_end, self._world.rng.choice([8, 8, 8, 2]), **memory)
        if self._world.faults.strikes(0.1 if job.writes else 0.005):
            job.pace = HUNG_PACE
        self._storage.start(job)
        return job

    def _poll(self):
        news = [DiskNews([], [], self.is_writable) for _ in self._ranks]
        for (rank, key), is_present in self.changes.items():
            (news[rank].added if is_present else news[rank].removed).append(key)
        self.changes = {}
        return (news,)

    def _read(self, pages):
        intact = []
        waits_for_read = self._worker.is_loading
        self._world.counts["reads that ended too late"] += not waits_for_read
        for key, cells in pages:
            found = [self.folder.files.get((rank, key)) for rank in self._ranks]
            for rank in self._ranks:
                if found[rank] == DAMAGED:
                    self._world.counts["damaged pages read"] += 1
                    self.folder.remove((rank, key))
            is_intact = None not in found and DAMAGED not in found
            page = as_seen_by(self._worker, found[-1]) if is_intact else {}
            self._storage.write_cells(cells, page)
            if is_intact:
                intact.append(key)
        return (intact,)

    def _write(self, pages):
        stored = []
        for key, cells in pages:
            page = self._storage.read_cells(cells)
            self._world.contents.check(key.group, key.block_hash, page, "a write to disk")
            if is_mixed(marks_of(page), self._worker.arithmetic):
                raise UnmarkedMixError(f"{self._worker.name} writes a mixed page to disk")
            ranks = [
                rank
                for rank in self._ranks
                if self.is_writable and not self._world.faults.strikes(0.02)
            ]
            for rank in ranks:
                self.folder.store((rank, key), page)
            if len(ranks) == len(self._ranks):
                stored.append(key)
        return (stored,)

    def _touch(self, keys):
        for name in [(rank, key) for key in reversed(keys) for rank in self._ranks]:
            if name in self.folder.files:
                self.folder.files.move_to_end(name)
        return ()

    def _drop_all(self):
        for name in list(self.folder.files):
            self.folder.remove(name)
        return ()

"""What a simulated page holds, and the checks on pages as they enter and leave a pool's cache."""

from functools import partial
from typing import NamedTuple

from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.graph.cache_specs import StateGroup
from support.simulator.model import (
    PAGE,
    RANKS,
    DroppedPageError,
    EarlyReuseError,
    ForeignReadError,
    UnmarkedMixError,
    undisturbed,
)


class Kv(NamedTuple):
    """One slot of a page: a token's KV, or a recurrent state."""

    context: tuple  # This has everything that the KV was computed from.
    # These are the arithmetics that have shaped it, and the names of the workers that had it, or
    # something that it was computed from, when they dropped their caches.
    marks: frozenset


def context_of(request, tokens, separates_replies):
    is_reply = separates_replies and len(tokens) > len(request.prompt)
    return request.cache_salt, tokens, len(request.prompt) if is_reply else None


def marks_of(page):
    return frozenset().union(*(kv.marks for kv in page.values()))


def is_mixed(marks, arithmetic):
    return any(other in marks for other in RANKS if other != arithmetic)


def dropped_by(worker, page):
    return {slot: Kv(kv.context, kv.marks | {worker.name}) for slot, kv in page.items()}


def as_seen_by(worker, page):
    """Returns a copy for another worker. A drop is one worker's affair, and does not travel."""
    return {slot: Kv(kv.context, kv.marks & {*RANKS, worker.name}) for slot, kv in page.items()}


def without_drops(page):
    return {slot: Kv(kv.context, kv.marks & frozenset(RANKS)) for slot, kv in page.items()}


class Contents:
    """Knows what each block hash names, for all requests that the world has seen."""

    def __init__(self, groups, separates_replies):
        self._groups = groups
        self._separates_replies = separates_replies
        self._contexts_by_hash = {}

    def learn(self, request):
        tokens = (*request.prompt, *undisturbed(request))
        reply_start = len(request.prompt) if self._separates_replies else None
        hashes = BlockHasher(b"", request.cache_salt, PAGE, reply_start).extend(tokens)
        for index, block_hash in enumerate(hashes):
            ends = range(index * PAGE + 1, (index + 1) * PAGE + 1)
            self._contexts_by_hash[block_hash] = [
                context_of(request, tokens[:end], self._separates_replies) for end in ends
            ]

    def check(self, group, block_hash, page, place):
        """A replay's hashes are not known here, so a page that a replay has cached fails too."""
        expected = self._contexts_by_hash.get(block_hash, [])
        if isinstance(self._groups[group], StateGroup):
            expected = expected[-1:]
        found = {slot: kv.context for slot, kv in page.items()}
        if not expected or found != dict(enumerate(expected)):
            raise ForeignReadError(f"{place} has {page} under the hash of {expected}")


class PoolMemory(dict):
    """The pages of a worker's pools, keyed by (group, page). A page is wiped as it is allocated."""

    def __init__(self, worker, pools):
        super().__init__()
        self._worker = worker
        self._pools = pools
        for group, pool in enumerate(pools):
            pool.allocate = partial(self._allocate, group, pool.allocate)
            pool.on_block_change = partial(self._block_changed, group)

    def mark_as_dropped(self):
        self.update({key: dropped_by(self._worker, page) for key, page in self.items()})

    def check_cached_pages(self):
        for group, pool in enumerate(self._pools):
            for block_hash in pool.block_hashes():
                self._check_cached(group, block_hash)

    def _allocate(self, group, allocate):
        page = allocate()
        if (group, page) in self._worker.pages_in_reach_of_copies():
            raise EarlyReuseError(f"{self._worker.name} reuses page {page} of group {group}")
        self[group, page] = {}
        return page

    def _block_changed(self, group, block_hash, is_present):
        if is_present:
            self._check_cached(group, block_hash)

    def _check_cached(self, group, block_hash):
        worker = self._worker
        pool = self._pools[group]
        page = pool.find(block_hash)
        worker.world.contents.check(group, block_hash, self[group, page], f"{worker.name}'s pool")
        marks = marks_of(self[group, page])
        if worker.name in marks:
            raise DroppedPageError(f"{worker.name} caches a page from before its drop")
        if page in pool.mixed:
            assert len(worker.world.arithmetics) > 1, "a page is called mixed without cause"
        elif is_mixed(marks, worker.arithmetic):
            raise UnmarkedMixError(f"{worker.name} caches a mixed page as its own")

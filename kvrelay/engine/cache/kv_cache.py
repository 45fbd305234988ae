"""Which pages a sequence holds, across all cache groups. Nothing here knows the model."""

import math
from collections import abc
from typing import NamedTuple

from kvrelay.engine.batch import ScheduledSequence
from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.engine.cache.loads import Loads
from kvrelay.engine.cache.pages import NULL_PAGE, PageCounts, PageKey, PagePool, PageRef
from kvrelay.engine.cache.pins import StepPins
from kvrelay.engine.cache.tables import (
    BlockHashes,
    KvTableManager,
    StateTableManager,
    TableManager,
)
from kvrelay.engine.cache.windows import WindowTableManager, likely_starts
from kvrelay.engine.request import Request
from kvrelay.engine.sequence import Sequence
from kvrelay.graph.cache_specs import PROMPT_CHUNK_TOKENS, CacheGroup, KvGroup

_STATE_PAGES_AT_START = 2  # A sequence takes its own page, and the snapshot that it starts from.


class _PrefixHit(NamedTuple):
    usable_tokens: int  # Every cache group can go on after this many tokens.
    shared_tokens: int  # The group that keeps the most history can go on after this many.


class KvCache:
    """Gives sequences their pages, from the prefix cache where it can."""

    def __init__(
        self,
        groups: abc.Sequence[CacheGroup],
        pages: abc.Sequence[int],
        fingerprint: bytes,
        *,
        prefix_caching: bool = True,
        separates_replies: bool = False,
        prompt_chunk_tokens: int = PROMPT_CHUNK_TOKENS,
    ) -> None:
        """`pages` has the size of each group's pool. `fingerprint` seeds every block hash.

        `separates_replies` is for a back end that has one arithmetic for a prompt's tokens and
        another for a reply's. No step then mixes the two in one sequence, and no page passes from
        one to the other. With a recurrent state, a prompt is cut only at multiples of
        `prompt_chunk_tokens`.
        """
        self.groups = groups
        self.pools = [PagePool(count) for count in pages]
        self.page_tokens = groups[0].page_tokens
        self.loads = Loads(self.pools)
        self.hit_pages = 0  # Sequences have found this many pages in the pools.
        self._drops = 0
        self._pins = StepPins()
        self._fingerprint = fingerprint
        self._prefix_caching = prefix_caching
        self._separates_replies = separates_replies

        has_state = not all(isinstance(group, KvGroup) for group in groups)
        self.prompt_chunk_tokens = prompt_chunk_tokens if separates_replies and has_state else 1
        # A reply's page that is hashed apart can serve only its own sequence, after a preemption.
        # So it is published only then, and pushes no prompt out of the cache. A model with a
        # recurrent state is the exception, because its snapshots cannot be published afterwards.
        self._withholds_replies = separates_replies and not has_state
        self._managers = [self._manager(index, group) for index, group in enumerate(groups)]
        self._kv_managers = [each for each in self._managers if isinstance(each, KvTableManager)]
        self._window_managers = [
            each for each in self._managers if isinstance(each, WindowTableManager)
        ]
        self._state_managers = [
            each for each in self._managers if isinstance(each, StateTableManager)
        ]

    def _manager(self, index: int, group: CacheGroup) -> TableManager:
        pool = self.pools[index]
        if isinstance(group, KvGroup):
            if group.history_tokens == math.inf:
                return KvTableManager(index, group, pool, self._pins)
            return WindowTableManager(index, group, pool, self._pins, self.prompt_chunk_tokens)
        return StateTableManager(
            index,
            group,
            pool,
            self._pins,
            takes_snapshots=self._prefix_caching,
            prompt_chunk_tokens=self.prompt_chunk_tokens,
        )

    # It says how much room there is.

    def counts(self) -> PageCounts:
        return sum((pool.counts() for pool in self.pools), PageCounts())

    def usage(self) -> float:
        """Returns how full the fullest pool is. Any one that is full keeps requests waiting."""
        return max(1 - pool.available / pool.total for pool in self.pools)

    def least_pages(self, sequence: Sequence) -> list[int]:
        """Returns how many pages it needs in each pool."""
        return [manager.least_pages(len(sequence.tokens)) for manager in self._managers]

    def is_shut_out(self, sequence: Sequence) -> bool:
        """Says whether quarantine leaves too few pages for it, even if nothing else ran."""
        length = len(sequence.tokens)
        return any(each.least_pages(length) > each.pool.usable for each in self._managers)

    def is_about_to_gain_pages(self) -> bool:
        """Says whether pages will come free in a moment, when their copies to a tier have ended."""
        return any(pool.is_about_to_gain_pages() for pool in self.pools)

    def awaits_snapshot_page(self, sequence: Sequence) -> bool:
        """Says whether a prompt's next step might leave no snapshot, only because of a copy."""
        needed = 1 if sequence.page_tables else 1 + _STATE_PAGES_AT_START
        return sequence.is_prefilling and any(
            each.pool.available < needed and each.pool.is_about_to_gain_pages()
            for each in self._state_managers
        )

    # A waiting sequence looks for its prefix.

    def block_hasher(self, request: Request) -> BlockHasher:
        reply_start = len(request.prompt) if self._separates_replies else None
        # A replay's hashes are its own, so it finds no page anywhere.
        seed = b"replay" if request.is_replay else self._fingerprint
        return BlockHasher(seed, request.cache_salt, self.page_tokens, reply_start)

    def block_hashes(self, sequence: Sequence) -> list[bytes]:
        """Returns the hashes of its full pages, or none without prefix caching."""
        return sequence.block_hasher.extend(sequence.tokens) if self._prefix_caching else []

    def block_hash_after(self, sequence: Sequence, num_tokens: int) -> bytes | None:
        """Returns the hash of the page that follows so many tokens, if that page can be shared."""
        hashes = self.block_hashes(sequence)
        index = num_tokens // self.page_tokens
        return hashes[index] if index < len(hashes) else None

    def is_delayed(self, sequence: Sequence) -> bool:
        """Says whether it should start a little later, for a longer hit or for its snapshots."""
        if not self.loads.sources:
            return False
        hashes = self.block_hashes(sequence)
        return self.loads.delays(sequence, hashes) or self.awaits_snapshot_page(sequence)

    def hit_tokens(self, sequence: Sequence) -> int:
        """Returns how many of its tokens would not have to be computed, if it started now."""
        return self._find_prefix(sequence).usable_tokens

    def hashes_beyond_hit(self, sequence: Sequence) -> list[bytes]:
        """Returns the hashes of the pages by which its prefix hit could still be longer."""
        if sequence.needs_prompt_logprobs or sequence.request.is_replay:
            return []
        first = self.hit_tokens(sequence) // self.page_tokens
        return self.block_hashes(sequence)[first : (len(sequence.tokens) - 1) // self.page_tokens]

    def _find_prefix(self, sequence: Sequence) -> _PrefixHit:
        if sequence.needs_prompt_logprobs:
            return _PrefixHit(usable_tokens=0, shared_tokens=0)
        # The last token is always computed, because its logits are needed.
        reusable_pages = (len(sequence.tokens) - 1) // self.page_tokens
        hashes = self.block_hashes(sequence)[:reusable_pages]
        ends_by_group = [
            manager.hit_ends(sequence, hashes, self.loads.holdings(manager.index, sequence)) | {0}
            for manager in self._managers
        ]
        return _PrefixHit(
            usable_tokens=max(set.intersection(*ends_by_group)) * self.page_tokens,
            shared_tokens=max(ends_by_group[0]) * self.page_tokens,
        )

    # A sequence takes its pages.

    def allocate(
        self, sequence: Sequence, watermark: int, step_tokens: int
    ) -> dict[PageKey, PageRef] | None:
        """Takes the longest prefix hit and new pages, or nothing if the rest would not fit.

        Returns the pages of the hit that the pool lacks, which sources must fill before any step.
        A windowed group gives only the first pages now, and more for each step of `step_tokens`.
        """
        if self._lacks_room_for_any_hit(sequence, watermark):
            return None
        hit = self._find_prefix(sequence)
        sequence.num_shared_tokens = hit.shared_tokens
        hashes = self.block_hashes(sequence)[: hit.usable_tokens // self.page_tokens]
        new_pages = self._take_pages(sequence, hit.usable_tokens, hashes, watermark, step_tokens)
        if new_pages is None:
            return None
        return {
            PageKey(ref.group, block_hash): ref
            for ref in new_pages
            if (block_hash := self._managers[ref.group].hash_in_hit(ref.table_index, hashes))
        }

    def reserve(self, sequence: Sequence, watermark: int) -> list[PageRef] | None:
        """Takes the pages that are needed to go on after the prompt, or nothing if they do not fit.

        Returns those of them that a transfer must fill.
        """
        hashes = self.block_hashes(sequence)
        return self._take_pages(sequence, len(sequence.tokens), hashes, watermark, step_tokens=0)

    def _lacks_room_for_any_hit(self, sequence: Sequence, watermark: int) -> bool:
        """The head of the queue is tried at every step, and this is much quicker than a search."""
        manager = self._managers[0]
        if manager in self._window_managers or manager in self._state_managers:
            return False
        lacking = manager.least_pages(len(sequence.tokens)) + watermark - manager.pool.available
        return lacking > 0 and lacking > manager.pool.count_held(self.block_hashes(sequence))

    def _take_pages(
        self,
        sequence: Sequence,
        computed: int,
        hashes: BlockHashes,
        watermark: int,
        step_tokens: int,
    ) -> list[PageRef] | None:
        """Gives a sequence its page tables, in all groups or in none. Returns the new pages."""
        length = len(sequence.tokens)
        claims = [
            manager.claim(sequence, computed, hashes, watermark, step_tokens)
            for manager in self._managers
        ]
        if not all(claim.fits(pool) for claim, pool in zip(claims, self.pools, strict=True)):
            return None

        new_pages = []
        for group, (claim, manager) in enumerate(zip(claims, self._managers, strict=True)):
            # The cached pages are retained first, because allocating could evict them.
            manager.pool.retain(claim.table)
            self.hit_pages += len(claim.table) - claim.table.count(NULL_PAGE)
            sequence.is_mixed |= not manager.pool.mixed.isdisjoint(claim.table)
            for index in claim.missing:
                claim.table[index] = manager.pool.allocate()
                new_pages.append(PageRef(group, index, claim.table[index]))
            sequence.page_tables.append(claim.table)
            manager.begin(sequence, is_transferred=computed == length)
        covered_pages = min(
            (len(sequence.page_tables[manager.index]) for manager in self._kv_managers),
            default=math.ceil(length / self.page_tokens),
        )
        # During a purge, a handoff may still bring it a wrong page. So it is never to publish.
        sequence.drops_before = -1 if self.loads.is_paused else self._drops
        sequence.num_covered_tokens = covered_pages * self.page_tokens
        sequence.num_scheduled_tokens = computed
        sequence.num_computed_tokens = computed
        if self._window_managers:
            sequence.likely_starts = likely_starts(
                sequence, self._window_managers, self.page_tokens
            )
        return new_pages

    def describe_tables(self, sequence: Sequence) -> None:
        """Has its next step carry its whole page tables, because it gets a new batch slot."""
        sequence.table_writes = {}  # A new slot's entries must come in their order.
        for manager in self._kv_managers:
            manager.begin(sequence, is_transferred=False)

    def can_grow(self, sequence: Sequence, length: int) -> bool:
        return all(
            manager.missing_pages(sequence, length) <= manager.pool.available
            for manager in self._kv_managers
        )

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Makes room for this many tokens, in all groups or in none."""
        if length <= sequence.num_covered_tokens:
            return True
        if not self.can_grow(sequence, length):
            return False
        self._extend(sequence, length)
        return True

    def _extend(self, sequence: Sequence, length: int) -> None:
        for manager in self._kv_managers:
            manager.extend(sequence, length)
        sequence.num_covered_tokens = length + -length % self.page_tokens

    # A sequence takes a step.

    def fewest_step_tokens(self, sequence: Sequence) -> int:
        """Returns the budget that a step must have, for this sequence to get anywhere in it."""
        prompt_tokens_left = sequence.prompt_length - sequence.num_scheduled_tokens
        return max(1, min(self.prompt_chunk_tokens, prompt_tokens_left))

    def shortest_step_end(self, sequence: Sequence) -> int:
        return sequence.num_scheduled_tokens + self.fewest_step_tokens(sequence)

    def begin_step(
        self, sequence: Sequence, step_number: int, furthest_end: int, watermark: int
    ) -> tuple[int, abc.Sequence[int]]:
        """Pins a sequence for a step that takes its tokens up to `furthest_end` at most.

        The sequence has the pages for its shortest step. For a longer one it takes windowed pages,
        as far as `watermark` of them stay available.

        Returns where the tokens end, and the page that the step writes in each state group.
        """
        sequence.last_step = step_number
        end = furthest_end
        if end > sequence.num_covered_tokens:
            for manager in self._window_managers:
                end = min(end, manager.furthest_end(sequence, watermark))
        prompt_length = sequence.prompt_length
        if self._separates_replies and sequence.num_scheduled_tokens < prompt_length:
            end = min(end, prompt_length)
        written_states: abc.Sequence[int] = ()
        if self._state_managers:
            end = min(manager.step_end(sequence, end) for manager in self._state_managers)
            hashes = self.block_hashes(sequence)
            written_states = [
                each.begin_step(sequence, end, hashes) for each in self._state_managers
            ]
        if self._window_managers:
            self._slide_windows(sequence, end)
        sequence.num_scheduled_tokens = end
        return end, written_states

    def _slide_windows(self, sequence: Sequence, end: int) -> None:
        """Leaves in the windowed tables of a sequence's next step only what that step needs."""
        if end > sequence.num_covered_tokens:
            self._extend(sequence, end)
        # If draft tokens in flight are rejected, the step starts earlier than was supposed.
        earliest_start = min(sequence.num_scheduled_tokens, len(sequence.tokens))
        for manager in self._window_managers:
            manager.hide_out_of_reach(sequence, earliest_start)
        sequence.num_hidden_tokens = earliest_start

    def begin_decode(self, sequence: Sequence, step_number: int) -> abc.Sequence[int]:
        """Does what `begin_step` does, in less time, for a reply's next token."""
        end = sequence.num_scheduled_tokens + 1
        if self._state_managers:
            _, written_states = self.begin_step(sequence, step_number, end, watermark=0)
            return written_states
        sequence.last_step = step_number
        sequence.num_scheduled_tokens = end
        return ()

    def step_ended(self, step_number: int) -> None:
        """Releases the pages that only this step could still touch."""
        self._pins.step_ended(step_number)

    # A sequence publishes its pages, and gives them up.

    def advance(
        self, sequence: Sequence, computed: int, written_states: abc.Sequence[int] = ()
    ) -> None:
        """Publishes the pages that are now full, and releases those that are now out of reach.

        `written_states` is from `begin_step`, unless the tokens were computed on another worker.
        """
        worth_publishing = computed
        if self._withholds_replies and computed > sequence.prompt_length:
            worth_publishing = sequence.prompt_length
        if worth_publishing // self.page_tokens > sequence.num_published_pages:
            self._publish(sequence, worth_publishing, written_states)
        for manager in self._window_managers:
            manager.release_out_of_reach(sequence, computed)
        sequence.num_computed_tokens = computed

    def keep_reply(self, sequence: Sequence) -> None:
        """Publishes what `advance` has withheld, because this sequence is going to resume."""
        if sequence.num_computed_tokens // self.page_tokens > sequence.num_published_pages:
            self._publish(sequence, sequence.num_computed_tokens, written_states=())

    def _publish(self, sequence: Sequence, end: int, written_states: abc.Sequence[int]) -> None:
        if sequence.request.is_replay or sequence.drops_before != self._drops:
            return
        hashes = self.block_hashes(sequence)
        for manager in self._kv_managers:
            manager.publish(sequence, end, hashes)
        for state_manager, written in zip(self._state_managers, written_states, strict=False):
            state_manager.end_step(sequence, written, end, hashes)
        sequence.num_published_pages = end // self.page_tokens
        if sequence.likely_starts:
            sequence.likely_starts = [
                (earliest, latest) for earliest, latest in sequence.likely_starts if latest > end
            ]

    def free(self, sequence: Sequence) -> None:
        """Gives up a sequence's pages. If it runs again, it starts from the prefix cache."""
        if sequence.page_tables:
            hashes = self.block_hashes(sequence)
            for window_manager in self._window_managers:
                window_manager.end(sequence, hashes)
            for state_manager in self._state_managers:
                state_manager.end(sequence, hashes)
            self.loads.prefix_used(hashes[: sequence.num_published_pages])
        # The last page is released first, so that a prefix is evicted after its continuations.
        for pool, table in zip(self.pools, sequence.page_tables, strict=False):
            self._pins.release(sequence, pool, reversed(table))
        sequence.page_tables = []
        sequence.table_writes = {}
        sequence.prompt_logprobs = []
        sequence.num_covered_tokens = 0
        sequence.num_scheduled_tokens = 0
        sequence.num_computed_tokens = 0
        sequence.num_published_pages = 0
        sequence.num_hidden_tokens = 0

    # Handoffs and audits reach its pages.

    def is_final(self, page: PageRef, scheduled: ScheduledSequence) -> bool:
        """Says whether the rest of the prompt leaves this table entry as this step left it."""
        if scheduled.samples:
            return True
        return self._managers[page.group].is_final(page.table_index, scheduled.end)

    def page_to_send(self, sequence: Sequence, destination: PageRef) -> PageRef:
        """Returns this worker's page for an entry that is final in another worker's table."""
        group, table_index, _ = destination
        page = self._managers[group].page_to_send(sequence, table_index)
        return PageRef(group, table_index, page)

    def retain(self, pages: abc.Iterable[PageRef]) -> None:
        for ref in pages:
            self.pools[ref.group].retain([ref.page])

    def release(self, pages: abc.Sequence[PageRef]) -> None:
        for ref in reversed(pages):
            self.pools[ref.group].release([ref.page])

    def full_pages(self, sequence: Sequence) -> list[PageRef]:
        """Returns the pages that it holds, and whose every byte follows from its tokens."""
        return [
            PageRef(manager.index, table_index, table[table_index])
            for manager, table in zip(self._managers, sequence.page_tables, strict=False)
            for table_index in manager.full_entries(sequence)
            if table[table_index] != NULL_PAGE
        ]

    def drop_all(self) -> None:
        """Empties the prefix cache and every source, because some page is known to be wrong.

        The sequences that hold pages now may have read it, so they publish no more.
        """
        self._drops += 1
        for pool in self.pools:
            for block_hash in list(pool.block_hashes()):
                pool.unpublish(block_hash)
        self.loads.drop_all()

    def may_have_read_wrong_page(self, sequence: Sequence) -> bool:
        """Says whether the cache has been emptied since the sequence took its pages."""
        return sequence.drops_before != self._drops

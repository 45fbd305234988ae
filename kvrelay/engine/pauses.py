"""Replies that get no further step, so that other requests can go on from their pages."""

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.request import Request
from kvrelay.engine.sequence import Sequence


class PausedReplies(dict[str, Sequence]):
    """The paused sequences by request id, oldest first. Each keeps whatever pages it had."""

    def __init__(self, cache: KvCache) -> None:
        super().__init__()
        self._cache = cache
        self._unreported: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self[sequence.request_id] = sequence
        self._unreported.append(sequence)

    def take_settled(self) -> list[str]:
        """Returns each paused request once, as soon as its last step has given its tokens."""
        if not self._unreported:
            return []
        still_open = [each for each in self._unreported if each.request_id in self]
        self._unreported = [each for each in still_open if each.is_in_flight]
        return [each.request_id for each in still_open if not each.is_in_flight]

    def can_serve(self, sequence: Sequence, tokens: list[int]) -> bool:
        """Says whether a paused sequence has the KV of exactly these tokens."""
        has_kv = bool(sequence.page_tables) and not self._cache.may_have_read_wrong_page(sequence)
        return has_kv and sequence not in self._unreported and sequence.tokens == tokens

    def hand_to(self, sequence: Sequence, request: Request) -> None:
        """The sequence stays paused, under the request's id, until it is queued."""
        self[request.id] = self.pop(sequence.request_id)
        sequence.serve(request)
        if sequence.speculation:
            # Accepted draft tokens are plain outputs, which would overtake the request's first.
            sequence.speculation.replace_proposal(())
        self._cache.describe_tables(sequence)

    def count_with_pages(self) -> int:
        return sum(bool(each.page_tables) for each in self.values())

    def next_to_evict(self) -> Sequence | None:
        """Returns the one that was paused last, of those whose pages could be freed at once."""
        evictable = (each for each in reversed(self.values()) if not each.is_in_flight)
        return next((each for each in evictable if each.page_tables), None)

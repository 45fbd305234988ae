"""The order in which a scheduler serves its sequences."""

from collections.abc import Collection
from operator import attrgetter

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.sequence import Sequence

# A prompt gives way to shorter ones until this many times its own work has been done.
_PATIENCE = 4


class QueuePolicy:
    """Serves sequences in the order of their arrival. A subclass can give them priorities."""

    def priority(
        self,
        sequence: Sequence,
        *,
        cache: KvCache,
        tokens_computed: int,
        others: Collection[Sequence],
        siblings: Collection[Sequence],
    ) -> int:
        """Returns the priority of a new sequence. A lower number goes first.

        `tokens_computed` counts the prompt tokens that the worker has computed so far. `others` are
        the sequences that the new one competes with, and `siblings` are those of them that belong
        to the same client's request.
        """
        return 0

    def insert(self, waiting: dict[str, Sequence], sequence: Sequence) -> None:
        """Puts a sequence in its place among the waiting ones, which are keyed by request id."""
        waiting[sequence.request.id] = sequence

    def order(self, ready: list[Sequence]) -> list[Sequence]:
        """Puts decodes before prefills, so that a long prompt cannot take a stream's turn."""
        decodes = []
        prefills = []
        for sequence in sorted(ready, key=attrgetter("priority")):
            if sequence.is_prefilling:
                prefills.append(sequence)
            else:
                decodes.append(sequence)
        return decodes + prefills


class ShortestPromptFirst(QueuePolicy):
    """Lets short prompts pass long ones, but not for ever.

    A priority is a deadline, measured in the prompt tokens that the worker has computed. It is
    fixed on arrival, so every prompt is the most urgent one in the end.
    """

    def priority(
        self,
        sequence: Sequence,
        *,
        cache: KvCache,
        tokens_computed: int,
        others: Collection[Sequence],
        siblings: Collection[Sequence],
    ) -> int:
        cached_tokens = cache.hit_tokens(sequence)
        work_tokens = len(sequence.tokens) - cached_tokens
        # A request's choices line up behind each other, so that other requests come in between.
        start = max([tokens_computed, *(sibling.priority for sibling in siblings)])
        deadline = start + _PATIENCE * work_tokens
        if sequence.needs_prompt_logprobs:
            return deadline  # It cannot use the prefix cache, so it gains nothing by waiting.

        # If another prompt is about to compute half of this one's missing pages, this one must not
        # pass it, or both would compute them.
        halfway = cached_tokens + work_tokens // 2
        block_hash = cache.block_hash_after(sequence, halfway)
        if block_hash is None:
            return deadline
        deadlines_of_same_prefix = [
            other.priority
            for other in others
            if cache.block_hash_after(other, halfway) == block_hash
        ]
        return max(deadline, min(deadlines_of_same_prefix, default=0))

    def insert(self, waiting: dict[str, Sequence], sequence: Sequence) -> None:
        in_order = sorted([*waiting.values(), sequence], key=lambda each: each.priority)
        waiting.clear()
        waiting.update((each.request.id, each) for each in in_order)

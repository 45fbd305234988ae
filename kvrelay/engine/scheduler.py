"""Continuous batching. Each request's computed count chases its length under a token budget.

Prefill, decode and colocated serving are all this one loop: schedule, run, complete. A second
step may be scheduled before the first completes; steps complete in order. A scheduler that
`overlap_scheduling` also gives that second step the tokens that the first has yet to draw.
"""

import math
from collections import abc
from collections.abc import Collection, Iterable
from dataclasses import replace

from kvrelay.engine import fairness
from kvrelay.engine.batch import (
    PLACEHOLDER,
    SamplingMetadata,
    ScheduledBatch,
    ScheduledSequence,
    StepResults,
)
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.request import Finish, Output, Request, Token
from kvrelay.engine.sequence import Sequence
from kvrelay.engine.spec_decode.ngram import Drafter, NgramConfig
from kvrelay.graph.cache_specs import MAX_SCORED_ROWS


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        max_sequences: int,
        max_step_tokens: int,
        *,
        overlap_scheduling: bool = False,
        lookup: NgramConfig | None = None,
        least_share: int = fairness.CPU_SHARE,
    ) -> None:
        """`lookup` drafts tokens. It needs a cache that can forget one, so no recurrent state.

        `least_share` is how many rows of a step one request may always have, whoever else runs.
        """
        self.cache = cache
        self.lookup = lookup
        self.drafted_tokens = self.accepted_tokens = 0
        self.overlap_scheduling = (
            overlap_scheduling and not lookup
        )  # a draft needs the token before it
        self.max_sequences = min(max_sequences, max_step_tokens)  # each gets a token a step
        self.max_step_tokens = max_step_tokens
        self.running: dict[str, Sequence] = {}  # oldest first
        self.waiting: dict[str, Sequence] = {}
        self.arriving: set[Sequence] = set()  # Their KV is on its way, and they hold batch slots.
        self.asking: Collection[Sequence] = ()  # the handoffs that wait for room, oldest first
        self.prompt_tokens_computed = 0
        self.preemptions = 0
        self._shares = fairness.StepShares(least_share)
        self._giving_way: Sequence | None = None  # It is preempted once it is out of flight.
        self._steps_planned = 0
        self._steps_in_flight = 0
        self._scored_rows = 0  # in the step that is being planned

    def add(self, request: Request) -> None:
        self.waiting[request.id] = self.cache.open(request)

    def add_by_due(self, sequence: Sequence) -> None:
        line = sorted([*self.waiting.values(), sequence], key=lambda c: c.due)
        self.waiting = {c.request.id: c for c in line}

    def adopt(self, sequence: Sequence, token: Token, cached_tokens: int) -> Output:
        """Goes on with a request whose prompt and first token were computed elsewhere."""
        sequence.cached_tokens = cached_tokens
        self.running[sequence.request.id] = sequence
        self.cache.advance(sequence, len(sequence.tokens), ())
        return self._append(sequence, token)

    def cancel(self, request_id: str) -> None:
        if sequence := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            self.cache.close(sequence)

    @property
    def has_free_seat(self) -> bool:
        return len(self.running) + len(self.arriving) < self.max_sequences

    @property
    def spare_pages(self) -> int:
        """What a newcomer must leave available, so that it is not the next to be preempted."""
        return len(self.running)

    def next_in_line(self) -> Sequence | None:
        """Returns who gets room next: the earlier of the first waiting request and the first
        handoff. Requests that have no choice in a batch slot go before those that have.
        """
        if not (self.waiting or self.asking):
            return None
        served = self._served_parents()
        return self._first_in_line(passing_over=served) or self._first_in_line(passing_over=())

    def _served_parents(self) -> Collection[str]:
        return fairness.count_choices([*self.running.values(), *self.arriving])

    def _first_in_line(self, passing_over: Collection[str]) -> Sequence | None:
        def eligible(line: Iterable[Sequence]) -> Iterable[Sequence]:
            return (c for c in line if c.request.parent_id not in passing_over)

        waiting = (c for c in eligible(self.waiting.values()) if not self.cache.is_shut_out(c))
        heads = (next(waiting, None), next(iter(eligible(self.asking)), None))
        return min(filter(None, heads), key=lambda c: c.arrival, default=None)

    def make_way_for(self, newcomer: Sequence) -> bool:
        """Preempts another request's further choice. Returns whether one has been preempted now."""
        if newcomer.request.parent_id in self._served_parents():
            return False
        return self._preempt_further_choice()

    def _preempt_further_choice(self) -> bool:
        victim = fairness.choice_to_preempt(self.running.values())
        if victim is None:
            return False
        if victim.is_in_flight:
            self._giving_way = victim
            return False
        self._preempt(victim)
        return True

    def _finish_giving_way(self) -> None:
        victim = self._giving_way
        if victim and not victim.is_in_flight:
            self._giving_way = None
            if victim.request.id in self.running:
                self._preempt(victim)

    def schedule(self) -> ScheduledBatch:
        chunks: list[ScheduledSequence] = []
        budget = self.max_step_tokens
        self._scored_rows = 0
        self._steps_planned += 1
        self._finish_giving_way()
        ready = [
            c
            for c in self.running.values()
            if (c.scheduled < len(c.tokens) or self._may_run_ahead(c)) and c is not self._giving_way
        ]
        ready = self._shares.select(ready)
        # Streams go before prompts, so that a long prompt cannot take their turn.
        for sequence in sorted(ready, key=lambda c: (len(c.tokens) - c.scheduled > 1, c.due)):
            if sequence.due and len(sequence.tokens) - sequence.scheduled > 1:
                budget = self._start_waiting(chunks, budget, due_before=sequence.due)
            if self._may_take(sequence, budget) and sequence.tables and self._make_room(sequence):
                chunks.append(self._take(sequence, budget))
                budget -= len(chunks[-1].tokens)
        self._start_waiting(chunks, budget)
        self._steps_in_flight += bool(chunks)
        return tuple(chunks)

    def _start_waiting(
        self, chunks: list[ScheduledSequence], budget: int, due_before: float = math.inf
    ) -> int:
        """Returns the budget that is left."""
        while budget and self.waiting:
            first = self.next_in_line()
            if not first or first in self.asking or not self._may_take(first, budget):
                break
            if first.due >= due_before:
                break
            if not (self.has_free_seat and self.cache.admit(first, self.spare_pages)):
                if self.make_way_for(first):
                    continue
                break
            if first.cached_tokens is None:
                first.cached_tokens = first.computed
            self.running[first.request.id] = self.waiting.pop(first.request.id)
            chunks.append(self._take(first, budget))
            budget -= len(chunks[-1].tokens)
        return budget

    def complete(self, plan: ScheduledBatch, results: StepResults) -> list[Output]:
        self._steps_in_flight -= 1
        outputs = []
        for chunk in plan:
            sequence = self.running.get(chunk.request_id)
            if sequence and chunk.drafted:
                outputs += self._accept(sequence, chunk, results[chunk.request_id])
            elif sequence:
                prompt_end = min(chunk.end, len(sequence.request.prompt))
                self.prompt_tokens_computed += max(0, prompt_end - chunk.start)
                self.cache.advance(sequence, chunk.end, chunk.tables)
                tokens = results[chunk.request_id] if chunk.wanted_rows else ()
                sequence.scores += [token for token in tokens[: len(chunk.scored)] if token]
                if chunk.samples:
                    outputs.append(self._append(sequence, self._with_scores(sequence, tokens[-1])))
            self.cache.release_tables(chunk.tables)
        return outputs

    def _accept(
        self, sequence: Sequence, chunk: ScheduledSequence, tokens: abc.Sequence[Token | None]
    ) -> list[Output]:
        """The KV of a wrong guess stays beyond `computed`, where it is overwritten."""
        outputs: list[Output] = []
        for computed, token in enumerate(tokens, start=chunk.start + 1):
            if not (outputs and outputs[-1].finish):
                sequence.scheduled = computed
                self.cache.advance(sequence, computed, chunk.tables)
                outputs.append(self._append(sequence, token))
        self.drafted_tokens += chunk.drafted
        self.accepted_tokens += len(outputs) - 1
        return outputs

    def _drafts(self, sequence: Sequence, budget: int) -> tuple[int, ...]:
        """Guesses take only the budget and the pages that nobody else needs."""
        request, length = sequence.request, len(sequence.tokens)
        if not self.lookup or sequence.scheduled != length - 1 or length <= request.known_tokens:
            return ()
        sequence.drafter = sequence.drafter or Drafter(self.lookup)
        drafts = sequence.drafter.draft(sequence.tokens, len(self.running))
        still_wanted = len(request.prompt) + request.sampling.max_tokens - length - 1
        most = min(still_wanted, budget - len(self.running), self.cache.page_tokens)
        drafts = drafts[: max(0, most)]
        has_pages = all(pool.available > self.spare_pages for pool in self.cache.pools)
        return (
            tuple(drafts) if drafts and has_pages and self.cache.grow(sequence, len(drafts)) else ()
        )

    def _may_run_ahead(self, sequence: Sequence) -> bool:
        """Whether the one step in flight draws its next token, and a further one is wanted.

        If that token ends the request after all, the further step's result is dropped.
        """
        request = sequence.request
        return (
            self.overlap_scheduling
            and self._steps_in_flight == 1
            and sequence.scheduled == len(sequence.tokens)
            and len(sequence.tokens) + 1 - len(request.prompt) < request.sampling.max_tokens
            and not (request.sampling.needs_history or sequence.scoring)
        )

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts until this sequence can grow: further choices first, and then the youngest.

        The sequence that would be preempted next has to wait instead.
        """
        if sequence.scheduled == len(sequence.tokens):
            # Do not preempt for a placeholder token: the request may stop before it is needed.
            return self.cache.grow(sequence)
        while not self.cache.grow(sequence):
            if self.cache.is_shut_out(sequence):
                self._preempt(sequence)
                return False
            if further := fairness.choice_to_preempt(self.running.values()):
                if further is sequence or not self._preempt_further_choice():
                    return False
                continue
            youngest = next(reversed(self.running.values()))
            # Preempting frees nothing that a step holds, so wait for that step first.
            if youngest is sequence or self._steps_in_flight:
                return False
            self._preempt(youngest)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        if sequence is self._giving_way:
            self._giving_way = None
        self.cache.close(sequence)
        self.waiting = {sequence.request.id: sequence} | self.waiting
        self.preemptions += 1

    def _may_take(self, sequence: Sequence, budget: int) -> bool:
        return budget > 0 and (not sequence.scoring or self._scored_rows < MAX_SCORED_ROWS)

    def _take(self, sequence: Sequence, budget: int) -> ScheduledSequence:
        request, start, sampling = sequence.request, sequence.scheduled, sequence.request.sampling
        sequence.last_step = self._steps_planned
        if sequence.scoring:
            budget = min(budget, MAX_SCORED_ROWS - self._scored_rows)
        length, drafts = sequence.planned_length, self._drafts(sequence, budget)
        end, tables = self.cache.take(sequence, min(length + len(drafts), start + budget))
        draw = None
        if end >= length:
            history = tuple(sequence.tokens) if sampling.needs_history else ()
            draw = SamplingMetadata(sampling, len(request.prompt), length, history)
        scored = request.prompt[start + 1 : end + 1] if sequence.scoring else ()
        self._scored_rows += len(scored)
        tokens = (*sequence.tokens[start:end], *drafts) or (PLACEHOLDER,)
        alternatives = sampling.prompt_logprobs or 0
        return ScheduledSequence(
            request.id, start, tokens, tables, draw, scored, alternatives, len(drafts)
        )

    @staticmethod
    def _with_scores(sequence: Sequence, token: Token | None) -> Token | None:
        if not (token and sequence.scoring):
            return token
        scores, sequence.scores = tuple(sequence.scores), []
        return replace(token, prompt=scores) if len(scores) == len(sequence.tokens) - 1 else None

    def _append(self, sequence: Sequence, token: Token | None) -> Output:
        request, finish = sequence.request, None
        if token is None:
            finish = Finish.NOT_FINITE
        else:
            sequence.tokens.append(token.id)
            if token.id in request.sampling.stop_token_ids:
                finish = Finish.STOP
            elif len(sequence.tokens) - len(request.prompt) >= request.sampling.max_tokens:
                finish = Finish.LENGTH
        if finish:
            self.cancel(request.id)
        return Output(request.id, token, finish, sequence.cached_tokens or 0)

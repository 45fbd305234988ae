"""Continuous batching. Each request's computed count chases its length under a token budget.

Prefill, decode and colocated serving are all this one loop: schedule, run, complete. A second
step may be scheduled before the first completes; steps complete in order. A scheduler that
`runs_ahead` also gives that second step the tokens that the first has yet to draw.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from kvrelay.engine import fairness
from kvrelay.engine.batch import UNSEEN, Chunk, Draw, Plan, Results
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.request import Finish, Output, Request, Token
from kvrelay.engine.sequence import Context
from kvrelay.engine.spec_decode.ngram import Drafter, Lookup
from kvrelay.graph.cache_specs import MAX_SCORED_ROWS


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        max_sequences: int,
        max_step_tokens: int,
        *,
        runs_ahead: bool = False,
        lookup: Lookup | None = None,
        least_share: int = fairness.CPU_SHARE,
    ) -> None:
        """`lookup` drafts tokens. It needs a cache that can forget one, so no recurrent state.

        `least_share` is how many rows of a step one request may always have, whoever else runs.
        """
        self.cache = cache
        self.lookup = lookup
        self.drafted_tokens = self.accepted_tokens = 0
        self.runs_ahead = runs_ahead and not lookup  # a draft needs the token before it
        self.max_sequences = min(max_sequences, max_step_tokens)  # each gets a token a step
        self.max_step_tokens = max_step_tokens
        self.running: dict[str, Context] = {}  # oldest first
        self.waiting: dict[str, Context] = {}
        self.arriving: set[Context] = set()  # Their KV is on its way, and they hold batch slots.
        self.asking: Collection[Context] = ()  # the handoffs that wait for room, oldest first
        self.prompt_tokens_computed = 0
        self.preemptions = 0
        self._shares = fairness.StepShares(least_share)
        self._giving_way: Context | None = None  # It is preempted once it is out of flight.
        self._steps_planned = 0
        self._steps_in_flight = 0
        self._scored_rows = 0  # in the step that is being planned

    def add(self, request: Request) -> None:
        self.waiting[request.id] = self.cache.open(request)

    def add_by_due(self, context: Context) -> None:
        line = sorted([*self.waiting.values(), context], key=lambda c: c.due)
        self.waiting = {c.request.id: c for c in line}

    def adopt(self, context: Context, token: Token, cached_tokens: int) -> Output:
        """Goes on with a request whose prompt and first token were computed elsewhere."""
        context.cached_tokens = cached_tokens
        self.running[context.request.id] = context
        self.cache.advance(context, len(context.tokens), ())
        return self._append(context, token)

    def cancel(self, request_id: str) -> None:
        if context := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            self.cache.close(context)

    @property
    def has_free_seat(self) -> bool:
        return len(self.running) + len(self.arriving) < self.max_sequences

    @property
    def spare_pages(self) -> int:
        """What a newcomer must leave available, so that it is not the next to be preempted."""
        return len(self.running)

    def next_in_line(self) -> Context | None:
        """Returns who gets room next: the earlier of the first waiting request and the first
        handoff. Requests that have no choice in a batch slot go before those that have.
        """
        if not (self.waiting or self.asking):
            return None
        served = self._served_parents()
        return self._first_in_line(passing_over=served) or self._first_in_line(passing_over=())

    def _served_parents(self) -> Collection[str]:
        return fairness.count_choices([*self.running.values(), *self.arriving])

    def _first_in_line(self, passing_over: Collection[str]) -> Context | None:
        def eligible(line: Iterable[Context]) -> Iterable[Context]:
            return (c for c in line if c.request.parent_id not in passing_over)

        waiting = (c for c in eligible(self.waiting.values()) if not self.cache.is_shut_out(c))
        heads = (next(waiting, None), next(iter(eligible(self.asking)), None))
        return min(filter(None, heads), key=lambda c: c.arrival, default=None)

    def make_way_for(self, newcomer: Context) -> bool:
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

    def schedule(self) -> Plan:
        chunks: list[Chunk] = []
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
        for context in sorted(ready, key=lambda c: (len(c.tokens) - c.scheduled > 1, c.due)):
            if context.due and len(context.tokens) - context.scheduled > 1:
                budget = self._start_waiting(chunks, budget, due_before=context.due)
            if self._may_take(context, budget) and context.tables and self._make_room(context):
                chunks.append(self._take(context, budget))
                budget -= len(chunks[-1].tokens)
        self._start_waiting(chunks, budget)
        self._steps_in_flight += bool(chunks)
        return tuple(chunks)

    def _start_waiting(self, chunks: list[Chunk], budget: int, due_before: float = math.inf) -> int:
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

    def complete(self, plan: Plan, results: Results) -> list[Output]:
        self._steps_in_flight -= 1
        outputs = []
        for chunk in plan:
            context = self.running.get(chunk.request_id)
            if context and chunk.drafted:
                outputs += self._accept(context, chunk, results[chunk.request_id])
            elif context:
                prompt_end = min(chunk.end, len(context.request.prompt))
                self.prompt_tokens_computed += max(0, prompt_end - chunk.start)
                self.cache.advance(context, chunk.end, chunk.tables)
                tokens = results[chunk.request_id] if chunk.wanted_rows else ()
                context.scores += [token for token in tokens[: len(chunk.scored)] if token]
                if chunk.samples:
                    outputs.append(self._append(context, self._with_scores(context, tokens[-1])))
            self.cache.release_tables(chunk.tables)
        return outputs

    def _accept(
        self, context: Context, chunk: Chunk, tokens: Sequence[Token | None]
    ) -> list[Output]:
        """The KV of a wrong guess stays beyond `computed`, where it is overwritten."""
        outputs: list[Output] = []
        for computed, token in enumerate(tokens, start=chunk.start + 1):
            if not (outputs and outputs[-1].finish):
                context.scheduled = computed
                self.cache.advance(context, computed, chunk.tables)
                outputs.append(self._append(context, token))
        self.drafted_tokens += chunk.drafted
        self.accepted_tokens += len(outputs) - 1
        return outputs

    def _drafts(self, context: Context, budget: int) -> tuple[int, ...]:
        """Guesses take only the budget and the pages that nobody else needs."""
        request, length = context.request, len(context.tokens)
        if not self.lookup or context.scheduled != length - 1 or length <= request.known_tokens:
            return ()
        context.drafter = context.drafter or Drafter(self.lookup)
        drafts = context.drafter.draft(context.tokens, len(self.running))
        still_wanted = len(request.prompt) + request.sampling.max_tokens - length - 1
        most = min(still_wanted, budget - len(self.running), self.cache.page_tokens)
        drafts = drafts[: max(0, most)]
        has_pages = all(pool.available > self.spare_pages for pool in self.cache.pools)
        return (
            tuple(drafts) if drafts and has_pages and self.cache.grow(context, len(drafts)) else ()
        )

    def _may_run_ahead(self, context: Context) -> bool:
        """Whether the one step in flight draws its next token, and a further one is wanted.

        If that token ends the request after all, the further step's result is dropped.
        """
        request = context.request
        return (
            self.runs_ahead
            and self._steps_in_flight == 1
            and context.scheduled == len(context.tokens)
            and len(context.tokens) + 1 - len(request.prompt) < request.sampling.max_tokens
            and not (request.sampling.needs_history or context.scoring)
        )

    def _make_room(self, context: Context) -> bool:
        """Preempts until this sequence can grow: further choices first, and then the youngest.

        The sequence that would be preempted next has to wait instead.
        """
        if context.scheduled == len(context.tokens):
            # Do not preempt for a placeholder token: the request may stop before it is needed.
            return self.cache.grow(context)
        while not self.cache.grow(context):
            if self.cache.is_shut_out(context):
                self._preempt(context)
                return False
            if further := fairness.choice_to_preempt(self.running.values()):
                if further is context or not self._preempt_further_choice():
                    return False
                continue
            youngest = next(reversed(self.running.values()))
            # Preempting frees nothing that a step holds, so wait for that step first.
            if youngest is context or self._steps_in_flight:
                return False
            self._preempt(youngest)
        return True

    def _preempt(self, context: Context) -> None:
        del self.running[context.request.id]
        if context is self._giving_way:
            self._giving_way = None
        self.cache.close(context)
        self.waiting = {context.request.id: context} | self.waiting
        self.preemptions += 1

    def _may_take(self, context: Context, budget: int) -> bool:
        return budget > 0 and (not context.scoring or self._scored_rows < MAX_SCORED_ROWS)

    def _take(self, context: Context, budget: int) -> Chunk:
        request, start, sampling = context.request, context.scheduled, context.request.sampling
        context.last_step = self._steps_planned
        if context.scoring:
            budget = min(budget, MAX_SCORED_ROWS - self._scored_rows)
        length, drafts = context.planned_length, self._drafts(context, budget)
        end, tables = self.cache.take(context, min(length + len(drafts), start + budget))
        draw = None
        if end >= length:
            history = tuple(context.tokens) if sampling.needs_history else ()
            draw = Draw(sampling, len(request.prompt), length, history)
        scored = request.prompt[start + 1 : end + 1] if context.scoring else ()
        self._scored_rows += len(scored)
        tokens = (*context.tokens[start:end], *drafts) or (UNSEEN,)
        alternatives = sampling.prompt_logprobs or 0
        return Chunk(request.id, start, tokens, tables, draw, scored, alternatives, len(drafts))

    @staticmethod
    def _with_scores(context: Context, token: Token | None) -> Token | None:
        if not (token and context.scoring):
            return token
        scores, context.scores = tuple(context.scores), []
        return replace(token, prompt=scores) if len(scores) == len(context.tokens) - 1 else None

    def _append(self, context: Context, token: Token | None) -> Output:
        request, finish = context.request, None
        if token is None:
            finish = Finish.NOT_FINITE
        else:
            context.tokens.append(token.id)
            if token.id in request.sampling.stop_token_ids:
                finish = Finish.STOP
            elif len(context.tokens) - len(request.prompt) >= request.sampling.max_tokens:
                finish = Finish.LENGTH
        if finish:
            self.cancel(request.id)
        return Output(request.id, token, finish, context.cached_tokens or 0)

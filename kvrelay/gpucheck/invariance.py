"""Generates one reply in every way that a worker may come to compute it."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvrelay.engine.batch import ScheduledBatch
from kvrelay.engine.request import Request, Sampling, Token
from kvrelay.engine.runner.device import device_runner
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.spec_decode.proposer import History
from kvrelay.engine.stepping import generate, new_scheduler, steps
from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import StateGroup
from kvrelay.kernels.backend import Program
from kvrelay.kernels.cuda.backend import TritonBackend

_ID = "watched"
_VOCABULARY = 50  # Every model has these tokens.
_WRONG_DRAFT_EVERY = 4


class _KnowingProposer:
    """Proposes the tokens that are going to come, but for a wrong one now and then."""

    max_draft_tokens = 2

    def __init__(self, tokens: Sequence[int]) -> None:
        self._proposals = list(tokens)
        for position in range(len(tokens) - 2, 0, -_WRONG_DRAFT_EVERY):
            self._proposals[position] = (tokens[position] + 1) % _VOCABULARY

    def propose(self, history: History, count: int) -> Sequence[int]:
        return self._proposals[len(history.tokens) :][:count]


class Ways:
    """Each way returns the reply's tokens with their logprobs, which show any bit that differs."""

    def __init__(
        self, backend: TritonBackend, program: Program, prompt_tokens: int, reply_tokens: int
    ) -> None:
        """The back end needs three batch slots. The reply needs seven tokens or more."""
        self._backend = backend
        self._program = program
        self._runner = device_runner(backend)
        self._rng = random.Random(0)
        sampling = Sampling(reply_tokens, seed=1, temperature=1, frequency_penalty=1, logprobs=5)
        self._request = Request(_ID, self._prompt(prompt_tokens), sampling)
        self._first_scheduler = self._scheduler()
        self.alone = generate(self._runner, self._first_scheduler, [self._request])[0][_ID]

    def others(self) -> Iterator[tuple[str, list[Token]]]:
        """Yields each further way's name, and its reply."""
        yield "after a cache hit", self._after_a_cache_hit()  # The others overwrite the cache.
        yield "in a batch, in other chunks", self._in_a_batch()
        yield "after preemption", self._after_preemption()
        yield "after a move", self._after_a_move()
        if not any(isinstance(group, StateGroup) for group in self._program.layout.groups):
            yield "with draft tokens", self._with_drafts()

    def _after_a_cache_hit(self) -> list[Token]:
        replies, batches = generate(self._runner, self._first_scheduler, [self._request])
        _require(_starts(batches)[0] > 0, "hit the prefix cache")
        return replies[_ID]

    def _in_a_batch(self) -> list[Token]:
        """The prompt shares steps with another's reply, and the reply with another's prompt."""
        prompt_tokens = len(self._request.prompt)
        chunk_tokens = self._first_scheduler.cache.prompt_chunk_tokens
        scheduler = self._scheduler(max_step_tokens=max(chunk_tokens, prompt_tokens // 2) + 1)
        requests = [self._neighbour("before", 1), self._request, self._neighbour("after", 40)]
        replies, batches = generate(self._runner, scheduler, requests)
        _require(sum(start < prompt_tokens for start in _starts(batches)) > 1, "cut the prompt")
        return replies[_ID]

    def _after_preemption(self) -> list[Token]:
        """A newcomer takes the batch slot of a request's further choice."""
        scheduler = self._scheduler(max_sequences=2)
        choices = [self._neighbour("first choice", 1), self._request]
        reply: list[Token] = []
        has_newcomer = False
        for _, outputs in steps(
            self._runner, scheduler, [replace(each, parent_id="parent") for each in choices]
        ):
            reply += [
                each.token for each in outputs.detailed if each.token and each.request_id == _ID
            ]
            if len(reply) >= 2 and not has_newcomer:
                scheduler.add(Request("newcomer", self._prompt(1), Sampling(1)))
                has_newcomer = True
        _require(scheduler.preemptions > 0, "preempt the request")
        return reply

    def _after_a_move(self) -> list[Token]:
        before_move = self.alone[:-2]
        moved = replace(self._request, resumed=tuple(token.id for token in before_move))
        replies, _ = generate(self._runner, self._scheduler(), [moved])
        return before_move + replies[_ID]

    def _with_drafts(self) -> list[Token]:
        proposer = _KnowingProposer([*self._request.prompt, *(token.id for token in self.alone)])
        runner = device_runner(self._backend, proposer=proposer)
        scheduler = new_scheduler(runner, self._program, max_sequences=1)
        replies, _ = generate(runner, scheduler, [self._request])
        is_some_of_each = 0 < scheduler.accepted_tokens < scheduler.drafted_tokens
        _require(is_some_of_each, "both accept and reject draft tokens")
        return replies[_ID]

    def _scheduler(self, max_sequences: int = 3, max_step_tokens: int | None = None) -> Scheduler:
        return new_scheduler(
            self._runner,
            self._program,
            max_sequences=max_sequences,
            max_step_tokens=max_step_tokens,
        )

    def _neighbour(self, name: str, prompt_tokens: int) -> Request:
        sampling = Sampling(self._request.sampling.max_tokens - 1, temperature=1, top_p=0.9)
        return Request(name, self._prompt(prompt_tokens), sampling)

    def _prompt(self, length: int) -> tuple[int, ...]:
        return tuple(self._rng.choices(range(_VOCABULARY), k=length))


def _starts(batches: Sequence[ScheduledBatch]) -> list[int]:
    """Returns where each of the watched request's steps starts."""
    return [each.start for batch in batches for each in batch if each.request_id == _ID]


def _require(has_happened: bool, what: str) -> None:
    if not has_happened:
        raise StartError(f"The check of exactness did not {what}, so it shows nothing.")

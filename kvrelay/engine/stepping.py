"""Drives a scheduler and a runner as a worker does, for checks that need no more of a worker."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future

from kvrelay.engine.batch import ScheduledBatch, StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.request import Request, StepOutputs, Token
from kvrelay.engine.runner.runner import Runner
from kvrelay.engine.scheduler import Scheduler
from kvrelay.kernels.backend import Program

Replies = dict[str, list[Token]]  # by request id


def new_scheduler(
    runner: Runner,
    program: Program,
    *,
    max_sequences: int,
    max_step_tokens: int | None = None,
    pages: tuple[int, ...] | None = None,
) -> Scheduler:
    """Returns a scheduler with an empty cache. It may be held to less than the program allows."""
    cache = KvCache(
        program.layout.groups,
        pages or program.settings.pages,
        fingerprint=b"",
        separates_replies=runner.backend.separates_replies,
    )
    return Scheduler(
        cache,
        max_sequences,
        max_step_tokens or program.settings.max_tokens,
        overlap_scheduling=runner.max_steps_in_flight > 1,
        max_draft_tokens=runner.max_draft_tokens,
    )


def steps(
    runner: Runner, scheduler: Scheduler, requests: Iterable[Request]
) -> Iterator[tuple[ScheduledBatch, StepOutputs]]:
    """Yields each step's batch and outputs as the step is collected."""
    for request in requests:
        scheduler.add(request)
    in_flight: deque[tuple[ScheduledBatch, Future[StepResults]]] = deque()
    while True:
        while len(in_flight) < runner.max_steps_in_flight and (batch := scheduler.schedule()):
            in_flight.append((batch, runner.submit(batch)))
        if not in_flight:
            break
        batch, results = in_flight.popleft()
        yield batch, scheduler.complete(batch, results.result())
    if scheduler.waiting or scheduler.running or scheduler.cache.counts().used:
        raise RuntimeError("The scheduler has stopped with requests or pages left.")


def generate(
    runner: Runner, scheduler: Scheduler, requests: Collection[Request]
) -> tuple[Replies, list[ScheduledBatch]]:
    """Returns each request's tokens, after its prompt logprobs if it has any, and all batches."""
    replies: Replies = {request.id: [] for request in requests}
    batches = []
    for batch, outputs in steps(runner, scheduler, requests):
        batches.append(batch)
        for request_id, token_id in zip(outputs.request_ids, outputs.token_ids, strict=True):
            replies[request_id].append(Token(token_id))
        for output in outputs.detailed:
            if output.token is None:
                raise RuntimeError(f"The logits of request {output.request_id} are not finite.")
            replies[output.request_id] += [*output.token.prompt, output.token]
    return replies, batches

"""Narrows a model's workers down to those among which placement may choose for a request."""

from collections.abc import Mapping, Sequence

from kvrelay.services.router.routing.requests import RequestT
from kvrelay.services.router.routing.worker_state import ModelPool, WorkerT

_MAX_FAILED_HANDOFFS = 2  # After this many, the decode worker computes the prompt.


def with_room(request: RequestT, workers: Sequence[WorkerT]) -> list[WorkerT]:
    """Returns the workers that can hold the request's tokens and at least one more."""
    length = len(request.tokens)
    return [worker for worker in workers if length < worker.max_tokens]


def preferred_decoders(request: RequestT, decoders: Sequence[WorkerT]) -> Sequence[WorkerT]:
    """Applies each preference in turn, and skips any that would leave no worker."""
    decoders = _not_silent(decoders)
    if request.failed_on:
        untried = [worker for worker in decoders if worker.id not in request.failed_on]
        decoders = untried or decoders
    if request.arithmetic:
        alike = [worker for worker in decoders if worker.arithmetic == request.arithmetic]
        decoders = alike or decoders

    # A worker that the reply might outgrow could cost a migration. So it is kept only if it is
    # less busy than every worker that can hold the whole reply.
    full_length = request.prompt_length + request.max_tokens
    large_enough = [worker for worker in decoders if full_length <= worker.max_tokens]
    if len(large_enough) in (0, len(decoders)):
        return decoders
    least_load = min(worker.total_load for worker in large_enough)
    return [
        worker
        for worker in decoders
        if full_length <= worker.max_tokens or worker.total_load < least_load
    ]


def _not_silent(workers: Sequence[WorkerT]) -> Sequence[WorkerT]:
    """Leaves out the silent workers, unless there are no others."""
    return [worker for worker in workers if not worker.silent] or workers


def usable_prefillers(request: RequestT, pool: ModelPool[WorkerT]) -> list[WorkerT]:
    if request.failed_handoffs >= _MAX_FAILED_HANDOFFS:
        return []
    length = len(request.tokens)
    return [
        worker
        for worker in _not_silent(pool.prefillers)
        if length <= worker.max_tokens and worker.id not in request.failed_on
    ]


def usable_lenders(request: RequestT, pool: ModelPool[WorkerT]) -> Mapping[str, WorkerT]:
    """A worker whose handoff has failed would probably fail a fetch too."""
    if not request.failed_on:
        return pool.lenders
    return {
        worker_id: worker
        for worker_id, worker in pool.lenders.items()
        if worker_id not in request.failed_on
    }

"""Measures a router's CPU time to place a request among 1,000 simulated workers, and its memory."""

import argparse
import random
import statistics
import time
import tracemalloc
from typing import Any

from kvrelay.config.faults import RoutingOptions
from kvrelay.directory.index import BlockIndex
from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.proto.v1 import inference_pb2, worker_pb2
from kvrelay.services.router.frontend.checked_request import CheckedRequest
from kvrelay.services.router.routing.placement import Placer
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.workers.choice import Choice
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.router.workers.transport import ChoiceDispatcher, GrpcTransport
from kvrelay.services.runtime.fingerprint import PROTOCOL_VERSION, block_hash_seed
from support.frontend import check_request, served_model

WORKERS = 1000
BLOCKS_PER_WORKER = 1000
CONVERSATIONS = 200
CONVERSATION_TOKENS = 8192
PROMPT_LENGTHS = (1024, 8192)
REQUESTS = 1000  # of each length
NEW_TOKENS = 256  # Each prompt ends with this many tokens that no worker has cached.
MAX_MODEL_LEN = 1 << 17
VOCAB_SIZE = 30_000
HASH_BYTES = 16
FINGERPRINT = {"protocol": PROTOCOL_VERSION}

rng = random.Random(0)


def random_tokens(count: int) -> list[int]:
    return rng.choices(range(VOCAB_SIZE), k=count)


# Every prompt begins with this, and every worker has cached it.
SHARED_PREFIX = random_tokens(512)


def block_hashes(tokens: list[int]) -> list[bytes]:
    return BlockHasher(block_hash_seed(FINGERPRINT), "", PAGE_TOKENS).extend(tokens)


def add_worker(dispatcher: ChoiceDispatcher, number: int) -> WorkerClient:
    role = "decode" if number % 2 else "prefill"
    description = worker_pb2.Description(
        id=f"{role}-{number}",
        role=role,
        model=inference_pb2.ModelInfo(max_model_len=MAX_MODEL_LEN),
        cache_pages=BLOCKS_PER_WORKER,
        fingerprint=FINGERPRINT,
        transfers_kv=True,
    )
    no_stub: Any = None  # A simulated worker is never called.
    worker = WorkerClient(description.id, description, stub=no_stub, is_listed=False)
    # A decode worker's load is counted in requests, and a prefill worker's in tokens.
    worker.other_load = rng.randrange(8 if role == "decode" else 4000)
    dispatcher.on_worker_joined(worker)
    return worker


def fill_caches(
    index: BlockIndex, workers: list[WorkerClient], conversations: list[list[int]]
) -> None:
    """Gives each conversation to one worker, and fills all workers up with unrelated blocks."""
    cached = [block_hashes(conversation) for conversation in conversations]
    tracemalloc.start()
    for number, worker in enumerate(workers):
        hashes = cached[number] if number < len(cached) else block_hashes(SHARED_PREFIX)
        unrelated = BLOCKS_PER_WORKER + len(SHARED_PREFIX) // PAGE_TOKENS - len(hashes)
        index.add(worker.id, [*hashes, *(rng.randbytes(HASH_BYTES) for _ in range(unrelated))])
    print(f"{len(index):,} blocks take {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB")
    tracemalloc.stop()


def record_durations(placer: Placer) -> list[float]:
    """Returns a list that gets the duration of each of the placer's decisions."""
    durations_s = []
    place = placer.place

    def timed_place(**arguments: Any) -> Any:
        began_s = time.thread_time()
        decision = place(**arguments)
        durations_s.append(time.thread_time() - began_s)
        return decision

    placer.place = timed_place  # type: ignore[method-assign, assignment]
    return durations_s


def time_submission(dispatcher: ChoiceDispatcher, request: CheckedRequest) -> float:
    """Returns the seconds that it takes to hash, place and send a request."""
    leader = dispatcher.registry.resolve("")
    parent = ParentRequest(
        model_name="", identity=leader.identity, settings=leader.settings, arrived_at_s=0
    )
    began_s = time.thread_time()
    choice = Choice(request, 0, parent)
    dispatcher.submit(choice)
    duration_s = time.thread_time() - began_s
    dispatcher.finish(choice)
    return duration_s


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    index = BlockIndex()
    dispatcher = ChoiceDispatcher(
        GrpcTransport(), RoutingOptions(), directory_index=index, has_listed_workers=False
    )
    workers = [add_worker(dispatcher, number) for number in range(WORKERS)]
    conversations = [
        SHARED_PREFIX + random_tokens(CONVERSATION_TOKENS) for _ in range(CONVERSATIONS)
    ]
    fill_caches(index, workers, conversations)
    model = served_model()
    model.info.vocab_size = VOCAB_SIZE  # The prompts are token ids, so no tokenizer sees them.

    decisions_s = record_durations(dispatcher.placer)
    for length in PROMPT_LENGTHS:
        decisions_s.clear()
        submissions_s = []
        for _ in range(REQUESTS):
            prompt = rng.choice(conversations)[: length - NEW_TOKENS] + random_tokens(NEW_TOKENS)
            request = check_request(
                model, MAX_MODEL_LEN, token_ids={"ids": prompt}, sampling={"max_tokens": 9}
            )
            submissions_s.append(time_submission(dispatcher, request))
        decision_ms = 1000 * statistics.median(decisions_s)
        submission_ms = 1000 * statistics.median(submissions_s)
        print(
            f"{length} tokens: the decision takes {decision_ms:.2f} ms, and "
            f"{submission_ms:.2f} ms with hashing and the worker's message"
        )


if __name__ == "__main__":
    main()

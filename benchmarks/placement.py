"""How long a router takes to place a request among 1,000 simulated workers, and its memory."""

import random
import statistics
import time
import tracemalloc

from kvrelay.config.faults import RoutingOptions
from kvrelay.directory.view import DirectoryView
from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.proto.v1 import generation_pb2, worker_pb2
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.workers.choice import Choice
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.router.workers.connections import WorkerConnections
from kvrelay.services.runtime.fingerprint import PROTOCOL_VERSION, key_seed

WORKERS, BLOCKS_EACH = 1000, 1000
FINGERPRINT = {"protocol": PROTOCOL_VERSION}
rng = random.Random(0)
OPENING = rng.choices(range(30_000), k=512)  # which every worker holds, and every prompt has


def keys_of(tokens):
    return BlockHasher(key_seed(FINGERPRINT), "", PAGE_TOKENS).extend(tokens)


def join(connections, index):
    role = ("prefill", "decode")[index % 2]
    description = worker_pb2.Description(
        id=f"{role}-{index}",
        role=role,
        model={"max_model_len": 1 << 17},
        cache_pages=BLOCKS_EACH,
        fingerprint=FINGERPRINT,
    )
    worker = WorkerClient(description.id, description, None, is_listed=False)
    worker.other_load = rng.randrange(8 if role == "decode" else 4000)
    connections.dispatcher.on_worker_joined(worker)
    return worker


def main():
    directory = DirectoryView(None)
    connections = WorkerConnections(
        "router", (), directory, None, RoutingOptions(), hang_timeout_s=8
    )
    dispatcher = connections.dispatcher
    blocks = directory.blocks
    workers = [join(connections, index) for index in range(WORKERS)]
    histories = [OPENING + rng.choices(range(30_000), k=8192) for _ in range(200)]
    held = [keys_of(history) for history in histories]

    tracemalloc.start()
    for index, worker in enumerate(workers):
        keys = held[index] if index < len(held) else keys_of(OPENING)
        filler = BLOCKS_EACH + len(OPENING) // PAGE_TOKENS - len(keys)
        blocks.add(worker.id, [*keys, *(rng.randbytes(16) for _ in range(filler))])
    print(f"{len(blocks):,} blocks take {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB")
    tracemalloc.stop()

    place, deciding_s = dispatcher._placer.place, []

    def timed_place(*args):
        began_s = time.perf_counter()
        placed = place(*args)
        deciding_s.append(time.perf_counter() - began_s)
        return placed

    dispatcher._placer.place = timed_place
    for length in (1024, 8192):
        launching_s = []
        deciding_s.clear()
        for turn in range(1000):
            prompt = rng.choice(histories)[: length - 256] + rng.choices(range(30_000), k=256)
            request = generation_pb2.Request(
                id=str(turn), prompt=prompt, sampling={"max_tokens": 9}
            )
            parent = ParentRequest("", workers[1].identity, workers[1].settings, arrived_at_s=0)
            began_s = time.perf_counter()
            choice = Choice(request, parent)
            dispatcher.submit(choice)
            launching_s.append(time.perf_counter() - began_s)
            dispatcher.finish(choice)
        deciding_ms, launching_ms = (1000 * statistics.median(s) for s in (deciding_s, launching_s))
        print(
            f"{length} tokens: the decision takes {deciding_ms:.2f} ms, and "
            f"{launching_ms:.2f} ms with hashing and the worker's message"
        )


if __name__ == "__main__":
    main()

"""Staged writes between two processes, with real NIXL, compared byte for byte."""

import multiprocessing
import os
import random

import numpy as np
import pytest

from kvrelay.engine.cache.pages import PageRef
from kvrelay.kernels.cuda import staging_sizes
from kvrelay.kvtransfer.outgoing import Write
from kvrelay.kvtransfer.reshard import Heads

pytestmark = pytest.mark.slow

SLOT_BYTES = 8192
BUFFER_BYTES = staging_sizes.STAGING_SLOTS * SLOT_BYTES
PAGES = 60
SENT_PAGES = 45
PAGES_PER_WRITE = 20
HEADS = [
    Heads(total=4, size_bytes=512),  # A slot holds several pages.
    Heads(total=1, size_bytes=1150),  # Every rank has the one head, which is no whole words.
    Heads(total=4, size_bytes=9004),  # Even one head is larger than a slot.
]
UNWRITTEN = 0xEE
TIMEOUT_S = 120


def whole_pools():
    """Returns the sender's KV as one rank would hold it: [page, head, byte] for each group."""
    rng = np.random.default_rng(0)
    return [rng.integers(256, size=(PAGES, *heads), dtype=np.uint8) for heads in HEADS]


def split(pools, ranks):
    def share(pool, rank):
        heads = pool.shape[1]
        first = rank * heads // ranks
        return pool[:, first : first + max(1, heads // ranks)].reshape(PAGES, -1).copy()

    return [[share(pool, rank) for pool in pools] for rank in range(ranks)]


def set_up_process(transports, slot_bytes):
    os.environ["UCX_TLS"] = transports
    staging_sizes.STAGING_SLOT_BYTES = slot_bytes


def send(pipe, ranks, transports, writes):
    from benchmarks.staged_link import StagedSender

    set_up_process(transports, SLOT_BYTES)
    sender = StagedSender(pipe, split(whole_pools(), ranks), HEADS)
    sizes = sender.write(writes)
    sender.close()
    slots = sender.buffers.slots
    return sizes, slots.used, slots.total * sender.buffers.slot_shape.slot_bytes


def receive(pipe, ranks, transports):
    from benchmarks import staged_link

    set_up_process(transports, SLOT_BYTES + 4096)  # The two ends need not agree.
    pools = split([np.full_like(pool, UNWRITTEN) for pool in whole_pools()], ranks)
    staged_link.receive(pipe, pools, HEADS)
    return pools


def scattered_pages(seed):
    rng = random.Random(seed)
    by_group = [rng.sample(range(PAGES), SENT_PAGES) for _ in HEADS]
    return tuple(
        PageRef(group, index, pages[index])
        for index in range(SENT_PAGES)
        for group, pages in enumerate(by_group)
    )


@pytest.mark.parametrize(
    ("transports", "sending_ranks", "receiving_ranks"),
    [
        ("tcp", 1, 1),
        ("tcp", 2, 4),
        ("posix,cma,self", 4, 2),
        ("posix,self", 2, 1),
    ],
)
def test_many_buffers_of_pages_arrive_exactly(transports, sending_ranks, receiving_ranks):
    sources = scattered_pages(seed=1)
    destinations = scattered_pages(seed=2)
    step = PAGES_PER_WRITE * len(HEADS)
    writes = [
        Write("request", "receiver", sources[at : at + step], destinations[at : at + step])
        for at in range(0, len(sources), step)
    ]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.staged_link", "pytest"])
    senders_end, receivers_end = context.Pipe()
    with context.Pool(2) as processes:
        receiving = processes.apply_async(receive, (receivers_end, receiving_ranks, transports))
        sending = processes.apply_async(send, (senders_end, sending_ranks, transports, writes))
        sizes, used_slots, buffer_bytes = sending.get(TIMEOUT_S)
        received = receiving.get(TIMEOUT_S)

    sent = whole_pools()
    expected = [np.full_like(pool, UNWRITTEN) for pool in sent]
    for source, destination in zip(sources, destinations, strict=True):
        expected[source.group][destination.page] = sent[source.group][source.page]
    np.testing.assert_equal(received, split(expected, receiving_ranks))

    # A head counts once for each receiving rank that holds it.
    page_bytes = sum(pool.shape[1] for pools in received for pool in pools)
    assert sum(sizes) == SENT_PAGES * page_bytes > 10 * BUFFER_BYTES
    assert buffer_bytes == BUFFER_BYTES
    assert used_slots == 0

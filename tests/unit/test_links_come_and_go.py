"""A worker's memory does not grow with the number of links and peers that it has had."""

import asyncio
import gc
import os
import pickle
import socket
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from kvrelay.engine.batch import StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.pages import PageRef
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup
from kvrelay.kernels.memory import host_pool
from kvrelay.kvtransfer import messages
from kvrelay.kvtransfer.nixl.endpoint import KvEndpoint
from kvrelay.kvtransfer.sender import Sender
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.transfer import outgoing_link
from kvrelay.services.transfer.lost_writers import MAX_FENCED_WINDOWS, LostWriters, RemoteWriter
from kvrelay.services.worker.ranks.executor import Executor
from kvrelay.services.worker.ranks.parts import KvEndpoints
from support.namespaces import in_namespaces

PAGE_BYTES = 1 << 16
# Its source page cannot be read, so it crashes just as it copies that into the receiver's queue.
CRASHING_WRITER = f"""
import ctypes, pickle, resource, sys
from kvrelay.engine.cache.pages import PageRef
from kvrelay.kernels.memory import host_pool
from kvrelay.kvtransfer.nixl.writer import KvWriter
from kvrelay.kvtransfer.reshard import Heads
from kvrelay.kvtransfer.outgoing import Write

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
pool = host_pool({PAGE_BYTES}, 1, shared=False)
kv_writer = KvWriter("writer", [pool], [Heads(1, {PAGE_BYTES})], loopback=True)
kv_writer.connect("receiver", pickle.load(sys.stdin.buffer))
write = Write("request", "receiver", (PageRef(0, 0, 0),), (PageRef(0, 0, 0),))
kv_writer.write(write).result()
ctypes.CDLL(None).mprotect(ctypes.c_void_p(pool.address), {PAGE_BYTES}, 0)
kv_writer.write(write).result()
"""
# In a process of its own, because NIXL's thread spins for good once its queue is blocked.
BLOCKED_RECEIVER = "import test_links_come_and_go as test; test.receive_from_a_crashing_writer()"


def open_kv_endpoint():
    pools = [host_pool(PAGE_BYTES, 1, shared=True)]
    return KvEndpoints(Executor(Reporter()), KvEndpoint("receiver", pools, loopback=True))


def test_failed_handoffs_take_bounded_memory_and_none_is_ever_called_drained():
    cache = KvCache([KvGroup(1, 1, 1, None, page_tokens=2)], [8], b"", prefix_caching=False)
    scheduler = Scheduler(cache, 4, 8)
    last = SimpleNamespace()
    io = SimpleNamespace(
        send=lambda target, message: setattr(last, "message", message),
        write=lambda write: setattr(last, "write", write),
        done=lambda request_id, committed: None,
    )
    sender = Sender(scheduler, io)

    def fail_a_write(number):
        request_id = f"{number:032}"
        target = f"decode-{number}"
        sender.submit(Request(request_id, (1, 2), Sampling(max_tokens=1)), target)
        sender.ask_ahead()
        sender.receive(target, messages.Grant(request_id, (PageRef(0, 0, 1),)))
        scheduler.complete(scheduler.schedule(), StepResults([1]))
        sender.write_ended(last.write, None)
        sender.link_lost(target)

    def answer(request_id):
        sender.receive("decode", messages.Abort(request_id))
        return type(last.message)

    tracemalloc.start()
    try:
        for number in range(4000):
            fail_a_write(number)
        gc.collect()  # which empties the free lists
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < 200_000
    assert {answer(f"{number:032}") for number in range(4000)} == {messages.Failed}
    others = [answer(f"other-{number}") for number in range(1000)]
    assert others.count(messages.Drained) > 980


def test_a_departed_worker_is_tried_ever_less_often_and_at_once_when_it_is_needed(monkeypatch):
    """The clock is the test's own, and moves only by the pauses that the link takes."""
    clock = SimpleNamespace(now_s=0.0)
    tried_at_s = []
    needed_at_s = []

    async def sleep(seconds):
        clock.now_s += seconds

    async def wait_for(waiting, seconds):
        if clock.now_s > 300 and not needed_at_s:
            assert link.need()
            needed_at_s.append(clock.now_s)
            return await waiting
        waiting.close()
        clock.now_s += seconds
        raise TimeoutError

    pauses = SimpleNamespace(**vars(asyncio) | {"sleep": sleep, "wait_for": wait_for})
    monkeypatch.setattr(outgoing_link, "asyncio", pauses)
    monkeypatch.setattr(outgoing_link, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        link = outgoing_link.OutgoingLink(
            f"127.0.0.1:{closed.getsockname()[1]}",
            worker_pb2.Hello(),
            timeout_s=60,
            on_message=pytest.fail,
            on_lost=lambda reason: tried_at_s.append(clock.now_s),
        )
        asyncio.run(link.keep_open())
    assert tried_at_s[:2] == [0, 1] and tried_at_s[-1] > 600
    assert len(tried_at_s) < 30
    assert needed_at_s[0] in tried_at_s


@pytest.mark.slow
def test_a_worker_drains_rather_than_keep_ever_more_windows_of_unseen_writers():
    kv_endpoint = open_kv_endpoint()
    causes = []
    lost_writers = LostWriters(kv_endpoint, asyncio.TaskGroup(), causes.append)

    async def lose_writers(epochs):
        await asyncio.gather(*map(kv_endpoint.open, epochs))
        await asyncio.gather(*map(kv_endpoint.fence, epochs))
        for epoch in epochs:
            await lost_writers.release_after_exit(RemoteWriter("prefill", process=None), epoch)

    asyncio.run(lose_writers(range(MAX_FENCED_WINDOWS)))
    assert causes == []
    asyncio.run(lose_writers([MAX_FENCED_WINDOWS]))
    assert "address space" in causes[0]


def receive_from_a_crashing_writer():
    kv_endpoint = open_kv_endpoint()
    lost_writers = LostWriters(
        kv_endpoint, asyncio.TaskGroup(), lambda cause: print(cause, flush=True)
    )
    endpoints = asyncio.run(kv_endpoint.open(1))
    subprocess.run([sys.executable, "-c", CRASHING_WRITER], input=pickle.dumps(endpoints))
    asyncio.run(lost_writers.check_queue(RemoteWriter("The writer", process=None)))
    os._exit(0)


@pytest.mark.slow
def test_a_worker_drains_when_a_writers_crash_has_blocked_the_shared_queue():
    environment = {"UCX_TLS": "posix,self", "PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.check_output(
        [sys.executable, "-c", BLOCKED_RECEIVER],
        env=os.environ | environment,
        text=True,
        timeout=100,
    )
    assert "The writer was lost in the middle of a write" in said


@pytest.mark.slow
def test_a_writers_exit_counts_only_if_no_link_can_hold_its_bytes_back():
    script = "from kvrelay.services.worker.handoff_wire import exit_scope; print(exit_scope())"

    def process_of_writer(*prefix):
        scope = subprocess.check_output([*prefix, sys.executable, "-c", script], text=True)
        hello = worker_pb2.Hello(pid=os.getpid(), exit_scope=scope.strip())
        return RemoteWriter.from_hello(hello).process

    assert process_of_writer().pid == os.getpid()
    assert process_of_writer(*in_namespaces("--net")) is None

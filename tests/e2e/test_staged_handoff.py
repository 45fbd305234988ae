"""Staged handoffs between real workers, some of which stall, fail or die in the middle."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from kvrelay.kernels.cuda.staging_sizes import STAGING_SLOTS
from kvrelay.kvtransfer.staging.slots import MAX_SLOTS_PER_PEER
from support import staged_worker
from support.faults import sampled, signalled
from support.forks import forked_with_torch
from support.front import eventually
from support.processes import Services

PAGE_BYTES = 16 * 3 * 2 * 16 * 2 * 2  # tokens, layers, KV heads, padded head size, K and V, bf16
BUFFER_BYTES = STAGING_SLOTS * staged_worker.SLOT_BYTES
NOTICE = "KV goes through pinned host memory, because the link has neither CUDA IPC (UCX_TLS"


class StagedCluster(Services):
    def __init__(self, model, roles, *, transports, hang_timeout_s=2, decode_flags=()):
        super().__init__({"UCX_TLS": transports}, launch=forked_with_torch)
        hang_flag = f"--hang-timeout={hang_timeout_s}"
        flags = [model, "--kv-cache-tokens=1024", "--max-num-batched-tokens=64", hang_flag]
        flags += ["--no-enable-prefix-caching", "--grpc-port=0"]
        commands = [[role, *flags, *(decode_flags if role == "decode" else ())] for role in roles]
        try:
            self.workers = self.start_workers(*commands, program=staged_worker.STAGED_WORKER)
            routing = ["--disaggregate=always", "--placement=round-robin"]
            self.front = self.start_front(*routing, hang_flag)
            self.settle()
        except BaseException:
            self.close()
            raise

    def add_worker_like(self, worker):
        command = worker.popen.args[len(staged_worker.STAGED_WORKER) :]
        (added,) = self.start_workers(command, program=staged_worker.STAGED_WORKER, redis=False)
        self.workers.append(added)
        eventually(lambda: added.popen.pid in [each["pid"] for each in self.front.ready(None)])

    def status(self, worker):
        return next(each for each in self.front.workers() if each["pid"] == worker.popen.pid)

    def settle(self):
        """Waits until every living worker is ready, and holds no page and no slot."""
        living = [worker for worker in self.workers if worker.popen.poll() is None]

        def all_are_ready():
            return len([each for each in self.front.ready(None) if not each["problem"]]) == len(
                living
            )

        eventually(all_are_ready)
        self.front.settle()
        eventually(lambda: not any(map(slots_in_use, living)))

    def signal(self, worker, signum):
        worker.popen.send_signal(signum)
        self.front.cluster()  # Once the worker has answered, it has run its signal handler.

    def assert_hands_off(self, request, expected):
        def computed_by_decode():
            return sum(each["prompt_tokens_computed"] for each in self.front.workers("decode"))

        before = computed_by_decode()
        assert self.front.generate(**request) == expected
        assert computed_by_decode() == before

    @contextmanager
    def stopped_before_a_write(self, prefill, request):
        """Gives the future of the request's reply, once the sender has stopped with a loan."""
        self.signal(prefill, staged_worker.STOP_BEFORE_WRITE)
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(self.front.generate, **request)
            try:
                eventually(lambda: is_stopped(prefill))
                yield reply
            finally:
                prefill.popen.send_signal(signal.SIGCONT)


def slot_counts(worker):
    return [0, *map(int, re.findall(r"Slots in use: (\d+)\.", worker.output))]


def slots_in_use(worker):
    return slot_counts(worker)[-1]


def kill(worker):
    worker.popen.kill()
    worker.popen.wait()


def is_stopped(worker):
    return psutil.Process(worker.popen.pid).status() == psutil.STATUS_STOPPED


def staging_buffer(decode):
    """Returns the bytes of a worker's buffer, which is its only memfd of that size."""
    files = Path(f"/proc/{decode.popen.pid}/fd").iterdir()
    memfds = [file for file in files if "kvrelay-pool" in os.path.realpath(file)]
    (buffer,) = (memfd for memfd in memfds if memfd.stat().st_size == BUFFER_BYTES)
    return buffer.read_bytes()


def short(seed):
    return sampled(seed, length=100, max_tokens=4)


@pytest.fixture(scope="module")
def undisturbed(tiny):
    """Gives a request's reply from a plain worker, which has no handoff."""
    with Services(launch=forked_with_torch) as services:
        services.start_workers(["decode", tiny("llama"), "--colocated", "--grpc-port=0"])
        front = services.start_front()
        eventually(lambda: front.ready("decode"))
        yield lambda request: front.generate(**request)


@pytest.fixture(scope="module", params=["tcp,cuda_copy", "posix,cma,self"])
def pair(tiny, request):
    with StagedCluster(tiny("llama"), ["prefill", "decode"], transports=request.param) as cluster:
        yield cluster


def test_a_prompt_of_many_buffers_passes_through_a_few_slots(pair, undisturbed):
    _, decode = pair.workers
    pair.settle()
    request = sampled(1, length=960, max_tokens=4)
    before = pair.status(decode)["transfer"]["bytes_received"]
    reports = [len(slot_counts(worker)) for worker in pair.workers]
    pair.assert_hands_off(request, undisturbed(request))
    received = pair.status(decode)["transfer"]["bytes_received"] - before
    assert received == 60 * PAGE_BYTES > 5 * BUFFER_BYTES
    for worker, earlier in zip(pair.workers, reports, strict=True):
        assert 1 < max(slot_counts(worker)[earlier:]) <= MAX_SLOTS_PER_PEER
    pair.settle()


def test_a_stopped_sender_is_fenced_and_its_late_write_reaches_no_slot(pair, undisturbed):
    prefill, decode = pair.workers
    pair.settle()
    fences = pair.status(decode)["transfer"]["fences"]
    with pair.stopped_before_a_write(prefill, short(2)) as reply:
        assert slots_in_use(decode)
        assert reply.result() == undisturbed(short(2))
        eventually(lambda: not slots_in_use(decode))
        status = pair.status(decode)
        assert status["transfer"]["fences"] == fences + 1
        assert status["blocks"]["quarantined"] == 0
        before_late_write = staging_buffer(decode)
    pair.settle()
    assert staging_buffer(decode) == before_late_write
    pair.assert_hands_off(short(3), undisturbed(short(3)))
    assert staging_buffer(decode) != before_late_write
    # The link has been opened again, and its path is not announced again.
    assert [worker.output.count(NOTICE) for worker in pair.workers] == [1, 1]


def test_a_failed_write_costs_a_fence_and_no_slot(pair, undisturbed):
    prefill, decode = pair.workers
    pair.settle()
    fences = pair.status(decode)["transfer"]["fences"]
    pair.signal(prefill, staged_worker.FAIL_WRITE)
    assert pair.front.generate(**short(4)) == undisturbed(short(4))
    pair.settle()
    assert pair.status(decode)["transfer"]["fences"] == fences + 1


@pytest.fixture(scope="module")
def patient(tiny):
    """Two workers of each role, none of which is given up on during a test."""
    roles = ["prefill", "prefill", "decode", "decode"]
    with StagedCluster(tiny("llama"), roles, transports="tcp", hang_timeout_s=60) as cluster:
        yield cluster


@contextmanager
def copies_held(cluster, workers):
    """Gives a function that waits for a held copy, and returns the worker that has it."""
    earlier = {worker: worker.output.count(staged_worker.HELD_NOTICE) for worker in workers}

    def holding():
        counts = ((worker, worker.output.count(staged_worker.HELD_NOTICE)) for worker in workers)
        return next((worker for worker, count in counts if count > earlier[worker]), None)

    for worker in workers:
        cluster.signal(worker, staged_worker.HOLD_COPIES)
    try:
        yield lambda: eventually(holding)
    finally:
        for worker in workers:
            worker.popen.send_signal(staged_worker.HOLD_COPIES)


def test_a_cancelled_handoff_keeps_its_pages_until_the_copy_into_them_has_ended(patient):
    front = patient.front
    patient.settle()
    before = sum(each["transfer"]["bytes_received"] for each in front.workers("decode"))
    with ThreadPoolExecutor() as pool, copies_held(patient, patient.workers[2:]) as wait_for_copy:
        pool.submit(front.generate, **sampled(5, length=900), request_id="cancelled")
        decode = wait_for_copy()
        assert front.client.abort("cancelled")
        eventually(lambda: not any(each["running"] + each["waiting"] for each in front.workers()))
        assert patient.status(decode)["blocks"]["used"] >= 900 // 16
        assert slots_in_use(decode)
    patient.settle()
    # The fragments that had not begun were dropped, so not even the first write was completed.
    assert sum(each["transfer"]["bytes_received"] for each in front.workers("decode")) == before


def test_a_stopped_receiver_holds_up_no_other_link_of_its_senders(patient, undisturbed):
    patient.settle()
    requests = [short(seed) for seed in range(10, 14)]
    with ThreadPoolExecutor() as pool:
        with copies_held(patient, patient.workers[2:]) as wait_for_copy:
            stalled = pool.submit(patient.front.generate, **sampled(9, length=600, max_tokens=4))
            decode = wait_for_copy()
            eventually(lambda: MAX_SLOTS_PER_PEER in map(slots_in_use, patient.workers[:2]))
            decode.popen.send_signal(signal.SIGSTOP)
        with signalled({"pid": decode.popen.pid}, signal.SIGSTOP):
            eventually(lambda: len(patient.front.ready("decode")) == 1)
            replies = [patient.front.generate(**request) for request in requests]
            assert MAX_SLOTS_PER_PEER in map(slots_in_use, patient.workers[:2])
        assert stalled.result() == undisturbed(sampled(9, length=600, max_tokens=4))
    assert replies == list(map(undisturbed, requests))
    patient.settle()
    assert not any(each["prompt_tokens_computed"] for each in patient.front.workers("decode"))


def test_a_link_with_cuda_ipc_uses_no_slot(tiny, undisturbed):
    transports = "posix,cma,self,cuda_copy,cuda_ipc"
    with StagedCluster(tiny("llama"), ["prefill", "decode"], transports=transports) as cluster:
        cluster.assert_hands_off(short(15), undisturbed(short(15)))
        for worker in cluster.workers:
            assert worker.output.count("from pool to pool, because the link has CUDA IPC") == 1
            assert not any(slot_counts(worker))


def test_a_sender_outlives_a_receiver_that_is_killed_in_mid_handoff(tiny, undisturbed):
    request = sampled(20, length=600, max_tokens=4)
    with StagedCluster(tiny("llama"), ["prefill", "decode"], transports="tcp") as cluster:
        prefill, decode = cluster.workers
        with ThreadPoolExecutor() as pool:
            with copies_held(cluster, [decode]) as wait_for_copy:
                reply = pool.submit(cluster.front.generate, **request)
                wait_for_copy()
                eventually(lambda: slots_in_use(prefill))
                kill(decode)
            cluster.add_worker_like(decode)
            assert reply.result() == undisturbed(request)
        cluster.settle()
        cluster.assert_hands_off(request, undisturbed(request))


def test_a_killed_senders_pages_are_freed_only_after_the_copies_into_them(tiny, undisturbed):
    request = sampled(21, length=300, max_tokens=4)
    with StagedCluster(tiny("llama"), ["prefill", "decode"], transports="tcp") as cluster:
        prefill, decode = cluster.workers
        with ThreadPoolExecutor() as pool, copies_held(cluster, [decode]) as wait_for_copy:
            reply = pool.submit(cluster.front.generate, **request)
            wait_for_copy()
            kill(prefill)
            assert reply.result() == undisturbed(request)
            eventually(lambda: cluster.status(decode)["transfer"]["fences"])
            assert cluster.status(decode)["blocks"]["quarantined"] == 19
        cluster.settle()


def test_without_a_fence_slots_wait_for_their_sender_while_others_go_on(tiny, undisturbed):
    roles = ["prefill", "decode"]
    with StagedCluster(
        tiny("llama"), roles, transports="tcp", decode_flags=["--no-fence"]
    ) as cluster:
        prefill, decode = cluster.workers
        with cluster.stopped_before_a_write(prefill, short(30)) as reply:
            assert reply.result() == undisturbed(short(30))
            eventually(lambda: cluster.status(decode)["blocks"]["quarantined"])
            held = slots_in_use(decode)
            assert held

            cluster.add_worker_like(prefill)
            cluster.assert_hands_off(short(31), undisturbed(short(31)))
            assert slots_in_use(decode) == held
        cluster.settle()
        assert cluster.status(decode)["transfer"]["fences"] == 0


def test_a_worker_restarts_if_too_much_of_its_buffer_stays_in_quarantine(tiny):
    flags = ["--no-fence", "--max-quarantine=0.05"]
    roles = ["prefill", "decode"]
    with StagedCluster(tiny("llama"), roles, transports="tcp", decode_flags=flags) as cluster:
        prefill, decode = cluster.workers
        # Its two pages are less than that share of the pool, and one slot is more of the buffer.
        with cluster.stopped_before_a_write(prefill, sampled(40, length=20, max_tokens=1)):
            decode.expect("of the staging buffer is in quarantine")

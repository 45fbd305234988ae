"""Real workers are replaced by different ones, behind a router that is never restarted."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrelay.proto.v1.inference_pb2 import FINISH_REASON_LENGTH
from support.faults import mid_stream, sampled
from support.forked_children import WITH_FORKED_CHILDREN
from support.forks import forked
from support.front import eventually
from support.processes import KVRELAY, Process, RedisServer, Served, Services
from support.saboteur import SLOWED, SLOWER_STEPS
from support.tiny import save_model

CHAT = [{"role": "user", "content": "hello"}]
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": None}  # It runs until the context is full.


class Changing(Services):
    """A router and its gateway, to which a test adds workers and from which it removes them."""

    def __init__(self):
        super().__init__(SLOWER_STEPS, launch=forked)
        self.front = self.start_front("--disaggregate=always")

    def add(self, role, model, *flags, state="ready"):
        usual = ["--kv-cache-tokens=1024", "--shutdown-timeout=0.1", "--served-model-name=m"]
        worker = self.start(role, model, *usual, *flags, program=SLOWED)
        assert worker.address
        eventually(lambda: self.shown(worker).get("state") == state)
        return worker

    def remove(self, worker, signum):
        worker.popen.send_signal(signum)
        worker.popen.wait(20)
        eventually(lambda: self.shown(worker).get("state", "lost") == "lost")

    def shown(self, worker):
        """Returns the worker's entry in /cluster, or an empty one."""
        return {entry["pid"]: entry for entry in self.front.workers()}.get(worker.popen.pid, {})

    def complete(self, **body):
        body = {"messages": CHAT, "temperature": 0, "return_token_ids": True} | body
        return self.front.http.post("/v1/chat/completions", json=body)


@pytest.fixture
def cluster():
    with Changing() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), "llama", seed=1)


def is_ready(worker):
    with Process([*KVRELAY, "probe", worker.address], launch=forked) as probe:
        return probe.popen.wait(60) == 0


def test_new_templates_names_defaults_and_pools_apply_and_no_request_fails(cluster, tiny):
    model = tiny("llama")
    old = [cluster.add("decode", model, "--served-model-name", "old", "m") for _ in range(2)]
    old.append(cluster.add("prefill", model))
    front = cluster.front
    request = sampled(1, max_tokens=40)
    expected = front.generate(**request)
    over = threading.Event()

    def use(name):
        turns = 0
        while not over.is_set():
            turns += 1
            assert front.generate(**request, model=name, cache_salt=str(turns)) == expected
            cluster.complete(model=name or None, max_tokens=10).raise_for_status()
        return turns

    new = ["--served-model-name", "new", "m", "--chat-template={{ 'NEW' }}"]
    new += ["--kv-cache-tokens=512", '--override-generation-config={"max_new_tokens": 3}']
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(use, name) for name in ("", "m", "m")]
        try:
            for index, worker in enumerate(old):
                cluster.add(cluster.shown(worker)["role"], model, *new)
                if index == 0:
                    listed = front.http.get("/v1/models").json()["data"]
                    assert [entry["id"] for entry in listed] == ["old", "m", "new"]
                cluster.remove(worker, signal.SIGTERM)
        finally:
            over.set()
    assert all(client.result() > 1 for client in clients)

    reply = cluster.complete(ignore_eos=True).json()
    assert reply["model"] == "new"
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 3)
    assert cluster.complete(model="old").status_code == 404
    assert front.client.model_info().max_model_len == 512
    front.settle()


def test_a_stream_moves_between_pools_of_different_sizes(cluster, tiny):
    front = cluster.front
    cluster.add("decode", tiny("llama"), "--kv-cache-tokens=128")
    large = cluster.add("decode", tiny("llama"), "--kv-cache-tokens=256")

    # The second stream starts in the small pool, since the large one is busier, and outgrows it.
    with mid_stream(front, [ENDLESS] * 2) as replies:
        whole, outgrown = replies()
    assert len(whole.ids) == 256 - 3
    assert outgrown == whole
    assert front.counts()["migrations"] == 1

    with mid_stream(front, [ENDLESS]) as replies:
        cluster.remove(large, signal.SIGKILL)
        (moved,) = replies()
    assert (moved.ids, moved.finish) == (whole.ids[: 128 - 3], FINISH_REASON_LENGTH)
    assert front.counts()["migrations"] == 2

    # This one is already longer than the pool that is left.
    large = cluster.add("decode", tiny("llama"))
    with mid_stream(front, [ENDLESS], tokens=130) as replies:
        cluster.remove(large, signal.SIGTERM)
        (ended,) = replies()
    assert 130 <= len(ended.ids) < 1000
    assert (ended.ids[:130], ended.finish) == (whole.ids[:130], FINISH_REASON_LENGTH)


def test_new_weights_are_refused_until_they_replace_the_old(cluster, tiny, other_weights):
    front = cluster.front
    old = cluster.add("decode", tiny("llama"))
    before = front.generate([5, 6, 7])
    prefill = cluster.add("prefill", other_weights, state="refused")
    assert "weights" in cluster.shown(prefill)["problem"]
    prefill.expect("refuses this worker: it differs from decode-")
    assert (is_ready(old), is_ready(prefill)) == (True, False)
    assert front.generate([5, 6, 7]) == before

    with mid_stream(front, [ENDLESS]) as begun, ThreadPoolExecutor() as pool:
        cluster.remove(old, signal.SIGKILL)
        waiting = pool.submit(front.generate, [5, 6, 7], model="m")
        several = pool.submit(cluster.complete, n=3, max_tokens=2)
        eventually(lambda: front.counts()["queued"] == 2)
        cluster.add("decode", other_weights, "--chat-template={{ 'NEW' }}")
        with pytest.raises(grpc.RpcError, match=r"(?s)UNAVAILABLE.*The model changed"):
            begun()
    assert waiting.result() == front.generate([5, 6, 7]) != before
    reply = several.result().json()
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (3, 3)
    assert is_ready(prefill)
    assert cluster.shown(prefill)["transfer"]["bytes_sent"] > 0


def test_a_stream_moves_to_its_own_arithmetic_and_a_mixed_cluster_is_shown(cluster, tiny):
    front = cluster.front
    first = cluster.add("decode", tiny("llama"))
    if cluster.shown(first)["kernels"] == "cpu-portable":
        pytest.skip("This processor runs only one kind of native kernels.")
    request = sampled(2, max_tokens=150)
    expected = front.generate(**request)
    assert not front.cluster()["mixed_arithmetic"]
    # This worker is the idlest and the longest connected after the first, so it would be next.
    odd = cluster.add("decode", tiny("llama"), "--kernels=cpu-portable")
    cluster.add("decode", tiny("llama"))
    assert front.cluster()["mixed_arithmetic"]
    assert "cpu-portable" in cluster.shown(odd)["arithmetic"]

    with mid_stream(front, [request]) as replies:  # Its prompt is cached on the first worker.
        assert cluster.shown(first)["running"] == 1
        cluster.remove(first, signal.SIGKILL)
        assert replies() == [expected]
    assert cluster.shown(odd)["prompt_tokens_computed"] == 0


def test_two_serves_that_share_redis_and_a_name_each_answer_from_their_own(tiny, other_weights):
    flags = ["--prefill-workers=0", "--kv-cache-tokens=256", "--served-model-name=m"]
    with RedisServer() as redis:
        shared = {"KVRELAY_REDIS_URL": redis.url, "KVRELAY_CLUSTER_TOKEN": "shared"}
        options = {"env": shared, "command": WITH_FORKED_CHILDREN, "launch": forked}
        with (
            Served(other_weights, *flags, **options) as theirs,
            Served(tiny("llama"), *flags, **options) as ours,
        ):
            expected = ours.generate([5, 6, 7])
            assert theirs.generate([5, 6, 7]) != expected
            states = {worker["state"]: worker for worker in ours.workers()}
            assert states.keys() == {"ready", "refused"}, json.dumps(states)
            os.kill(states["ready"]["pid"], signal.SIGKILL)
            eventually(lambda: not ours.ready("decode"))
            assert ours.generate([5, 6, 7]) == expected

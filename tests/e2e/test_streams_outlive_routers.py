"""A router is lost under a load in every protocol, and each reply equals the undisturbed one.

The decode worker holds every reply at a chosen token until the router is gone. So the fault falls
at that token however slow the machine is, and only a reply that is resumed can end.
"""

import itertools
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
from tokenizers import Tokenizer

from kvrelay.client import Client
from support.forks import forked
from support.front import Front, eventually
from support.holding import Hold
from support.metrics import Scrape
from support.processes import Served, Services, free_port
from support.questions import ClientCall, HttpCall, Question
from support.scripted import save_agent_model

# With this length a token ends with </think>, as one must for a grammar to begin there.
THOUGHT = "They ask for two notes, which I had better write down before I forget either of them."
FIRST_NOTE = "Buy bread."
SECOND_NOTE = "Water the ferns, feed the cat, wind the clock, lock the gate, and then go to bed."
REPLY = f"<think>{THOUGHT}</think>\n\nAt once." + "".join(
    f'<tool_call>\n{{"name": "note", "arguments": {{"text": "{note}"}}}}\n</tool_call>'
    for note in (FIRST_NOTE, SECOND_NOTE)
)
# A router is lost just after one of these.
IN_REASONING = "had better"
IN_ARGUMENTS = "wind the"
# At IN_ARGUMENTS, half of this has been held back.
STOP = "feed the cat, wind the clock, lock the gate"
BEFORE_STOP = "Water the ferns,"

_DIGITS = 90  # A grammar's reply is still among these when the script is at IN_ARGUMENTS.
_PLAIN = Question([{"role": "user", "content": "Take these notes. " * 4}], max_tokens=400)
_ANY_TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
_ONLY_DIGITS = {
    "type": "object",
    "properties": {"text": {"type": "string", "pattern": f"^[0-9]{{{_DIGITS}}}$"}},
    "required": ["text"],
    "additionalProperties": False,
}
# The script has no digits, so each one depends on the seed and on those before it.
_SAMPLED = replace(_PLAIN, sampling={"seed": 7, "temperature": 1.0, "frequency_penalty": 0.1})
QUESTIONS = {
    "calls": replace(_SAMPLED, tool_schema=_ANY_TEXT),
    "stop": replace(_SAMPLED, stop=STOP),
    "grammar": replace(_SAMPLED, reply_schema=_ONLY_DIGITS),
    "forced call": replace(_SAMPLED, tool_schema=_ONLY_DIGITS, must_call=True, max_tokens=200),
}
QUESTIONS |= {f"{name}, n=3": replace(question, n=3) for name, question in QUESTIONS.items()}
_WORKER_FLAGS = ["--kv-cache-tokens=32768", "--served-model-name=m"]
# On a starved machine, none of these timeouts may be the fault that a test sees.
_PATIENCE = "--hang-timeout=60"
_salts = map(str, itertools.count())


class Load:
    """Every question at once: in each protocol, streamed and not, and through the Python client."""

    def __init__(self, http, client):
        self.calls = {}
        for name, question in QUESTIONS.items():
            for protocol, stream in itertools.product(question.protocols, (True, False)):
                # With a salt of its own, no prompt has cached tokens to report.
                fields = {"stream": stream, "model": "m", "cache_salt": next(_salts)}
                self.calls[name, protocol, stream] = HttpCall(http, question, protocol, **fields)
            self.calls[name, "grpc", True] = ClientCall(client, question, cache_salt=next(_salts))
        self.choice_count = sum(QUESTIONS[name].n for name, _, _ in self.calls)
        self._running = {}

    def start(self):
        pool = ThreadPoolExecutor(len(self.calls))
        self._running = {key: pool.submit(call.run) for key, call in self.calls.items()}
        pool.shutdown(wait=False)  # If a test fails, its held replies end only with the cluster.

    def replies(self):
        return {key: running.result(timeout=120) for key, running in self._running.items()}

    def wait_until(self, condition):
        """Waits for a condition, which must come true before any reply ends."""

        def holds():
            ended = {key: each.result() for key, each in self._running.items() if each.done()}
            assert ended == {}
            return condition()

        eventually(holds, timeout_s=120)

    def streamed_so_far(self, name):
        """Returns what each stream of this question has had, as JSON."""
        streams = [call for key, call in self.calls.items() if key[0] == name and call.stream]
        return [json.dumps(call.so_far()) for call in streams]


class TwoRouters(Services):
    """Two workers, a gateway that finds its routers in Redis, and a router with room for a second.

    The second starts only once the load is under way, so the first is known to carry all of it.
    """

    def __init__(self, model, folder):
        super().__init__(launch=forked)
        self.hold = Hold(folder)
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        self._next_addresses = itertools.cycle(self.addresses)
        self._model = model

    def start_all(self):
        commands = [
            [role, self._model, *_WORKER_FLAGS, _PATIENCE] for role in ("prefill", "decode")
        ]
        self.processes = self.start_workers(*commands, program=self.hold.program)
        self.router = self._start_router()
        gateway = self.start("gateway", "--port=0")
        self.processes.append(gateway)
        self.front = self.enter_context(Front(self.router.address, f"http://{gateway.address}"))

    def replace_router(self, signum):
        """Starts the other router, and ends the one that has served so far."""
        lost, self.router = self.router, self._start_router()
        lost.popen.send_signal(signum)
        lost.popen.wait(60)

    def _start_router(self):
        port = next(self._next_addresses).rpartition(":")[2]
        flags = ["--disaggregate=always", "--shutdown-timeout=0.1", _PATIENCE]
        router = self.start("router", f"--grpc-port={port}", *flags)
        assert router.address
        self.processes.append(router)
        return router


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("notes"), [REPLY])


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    with TwoRouters(model, tmp_path_factory.mktemp("hold")) as cluster:
        cluster.start_all()
        yield cluster


@pytest.fixture(scope="module")
def undisturbed(cluster):
    with Client(cluster.router.address) as client:
        load = Load(cluster.front.http, client)
        load.start()
        return load.replies()


@pytest.fixture(scope="module")
def tokens_until(model, undisturbed):
    """Gives a function from a piece of the script to the count of tokens that ends it."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    (choice,) = undisturbed["calls", "grpc", True]
    texts = list(itertools.accumulate(map(tokenizer.id_to_token, choice["token_ids"])))
    return lambda piece: next(count for count, text in enumerate(texts, 1) if piece in text)


@contextmanager
def held_after(piece, load, hold, tokens_until):
    """The body starts or resumes the load, which then runs up to this piece of the script."""
    with hold.at(tokens_until(piece)) as held_count:
        yield
        load.wait_until(lambda: held_count() == load.choice_count)
    load.wait_until(lambda: all(piece in text for text in load.streamed_so_far("calls")))
    if piece == IN_ARGUMENTS:
        load.wait_until(lambda: all(BEFORE_STOP in text for text in load.streamed_so_far("stop")))
        assert not any(piece in text for text in load.streamed_so_far("stop"))


def test_the_undisturbed_replies_use_every_feature(undisturbed):
    def choices(name):
        return undisturbed[name, "chat", False]["choices"]

    def notes(choice):
        calls = choice["message"]["tool_calls"]
        return [json.loads(call["function"]["arguments"])["text"] for call in calls]

    thoughts = {choice["message"]["reasoning"] for name in QUESTIONS for choice in choices(name)}
    assert thoughts == {THOUGHT}
    assert notes(choices("calls")[0]) == [FIRST_NOTE, SECOND_NOTE]
    assert choices("stop")[0]["stop_reason"] == STOP
    texts = [json.loads(each["message"]["content"])["text"] for each in choices("grammar, n=3")]
    forced_texts = [notes(choice)[0] for choice in choices("forced call, n=3")]
    for three in (texts, forced_texts):
        assert len(set(three)) == 3
        assert all(text.isdigit() and len(text) == _DIGITS for text in three)


@pytest.mark.parametrize(
    ("signum", "pieces"),
    [(signal.SIGKILL, [IN_REASONING, IN_ARGUMENTS]), (signal.SIGTERM, [IN_ARGUMENTS])],
    ids=["killed twice", "drained"],
)
def test_every_reply_equals_the_undisturbed_one_and_no_page_leaks(
    cluster, undisturbed, tokens_until, signum, pieces
):
    with Client(cluster.addresses) as client:
        load = Load(cluster.front.http, client)
        with held_after(pieces[0], load, cluster.hold, tokens_until):
            load.start()
        for piece in pieces[1:]:
            with held_after(piece, load, cluster.hold, tokens_until):
                cluster.replace_router(signum)
        cluster.replace_router(signum)
        assert load.replies() == undisturbed

    assert Scrape.of(cluster.front).total("resumes_total") == len(load.calls)
    cluster.front.settle()
    assert len(cluster.front.ready(None)) == 2
    assert [each.output for each in cluster.processes if "Traceback" in each.output] == []


def test_replies_outlive_the_only_router_of_serve(model, undisturbed, tokens_until, tmp_path):
    hold = Hold(tmp_path)
    flags = [*_WORKER_FLAGS, _PATIENCE, "--disaggregate=always"]
    with (
        Served(model, *flags, command=hold.program, launch=forked) as served,
        Client([served.grpc_address]) as client,
    ):
        load = Load(served.http, client)
        with held_after(IN_ARGUMENTS, load, hold, tokens_until):
            load.start()
        listener_of(served.grpc_address, served.process).kill()
        assert load.replies() == undisturbed

        served.process.expect(r"router \(pid \d+\) was killed by SIGKILL")
        assert Scrape.of(served).total("resumes_total") == len(load.calls)
        served.settle()


def listener_of(address, parent):
    """Returns the child that listens at this address."""
    port = int(address.rpartition(":")[2])
    (child,) = [
        child
        for child in psutil.Process(parent.popen.pid).children()
        for found in child.net_connections()
        if found.status == psutil.CONN_LISTEN and found.laddr.port == port
    ]
    return child

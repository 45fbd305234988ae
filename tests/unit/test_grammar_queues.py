"""Cheap grammars never wait for expensive ones, in the router or in a worker."""

import asyncio
import json
import threading
from concurrent.futures import wait

import pytest
from llguidance import LLTokenizer

from kvrelay.engine.sampling.masks import Masks
from kvrelay.errors import OverloadedError, RequestError
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.router.frontend.grammar_checks import GrammarChecks, Tier
from kvrelay.services.runtime.work_queue import Capacity, WorkQueue
from kvrelay.services.worker import grammars
from kvrelay.services.worker.grammars import GrammarGate
from kvrelay.text import grammar, grammar_probe
from kvrelay.text.grammar_probe import CompileResult, GrammarSpec, ProbeServer
from support.frontend import check_request, check_request_async, served_model
from support.tiny import byte_tokenizer

TIERS = [
    Tier(cpu_s=0.05, memory_mib=48, max_waiting=100, niceness=0),
    Tier(cpu_s=0.4, memory_mib=160, max_waiting=2, niceness=0),
]


def expensive(number):
    return [GrammarSpec(grammar.from_regex(r"\w*" * 5000 + str(number)), "The regex")]


def cheap(word):
    return [GrammarSpec(grammar.from_choices([word, "no"]), "The choice")]


@pytest.mark.slow
def test_a_cheap_grammar_passes_any_number_of_expensive_ones_and_their_queue_is_bounded():
    async def scenario():
        checks = GrammarChecks(TIERS)
        flood = [asyncio.create_task(checks.check(expensive(n), 1)) for n in range(12)]
        first = await checks.check(cheap("yes"), 1)
        assert (first.compiled.problem, first.tier) == ("", 0)
        assert sum(task.done() for task in flood) <= 1
        await asyncio.wait(flood, return_when=asyncio.FIRST_EXCEPTION)
        assert not (await checks.check(cheap("maybe"), 1)).compiled.problem
        assert not all(task.done() for task in flood)
        return await asyncio.gather(*flood, return_exceptions=True)

    results = asyncio.run(scenario())
    tried = [result for result in results if not isinstance(result, OverloadedError)]
    assert 3 <= len(tried) < len(results)
    assert all("more than 0.4 s to compile" in checked.compiled.problem for checked in tried)


def test_requests_with_one_grammar_share_its_probe_though_the_first_leaves(monkeypatch):
    probes = []
    probe = ProbeServer.probe
    monkeypatch.setattr(ProbeServer, "probe", lambda *args: probes.append(1) or probe(*args))

    async def scenario():
        checks = GrammarChecks(TIERS[1:])
        first, *rest = [asyncio.create_task(checks.check(cheap("yes"), 1)) for _ in range(20)]
        await asyncio.sleep(0)
        first.cancel()
        return [*await asyncio.gather(*rest), await checks.check(cheap("yes"), 1)]

    assert {checked.compiled.problem for checked in asyncio.run(scenario())} == {""}
    assert len(probes) == 1


def test_a_probe_has_an_allowance_of_time_and_of_memory():
    small = [GrammarSpec(grammar.from_regex(r"\w*" * 100), "The regex")]
    server = ProbeServer(cpu_s=0.25, memory_bytes=1 << 30)
    assert server.probe(expensive(0)) is None
    assert not server.probe(small).problem
    large = [GrammarSpec(grammar.from_regex(r"\w*" * 1000), "The regex")]
    assert ProbeServer(cpu_s=60, memory_bytes=24 << 20).probe(large) is None
    assert not ProbeServer(cpu_s=60, memory_bytes=160 << 20).probe(large).problem


def tool(name, strict=False, **more):
    properties = {name: {"type": "string"}, "limit": {"type": "integer", "maximum": 1000}, **more}
    schema = {"properties": properties, "required": list(more), "additionalProperties": False}
    return {"name": name, "parameters_json": json.dumps(schema), "strict": strict}


def forced_call(tools):
    messages = [{"role": "user", "content": "Go"}]
    chat = {"messages": messages, "tools": tools, "tool_choice": "TOOL_CHOICE_REQUIRED"}
    return {"chat": chat, "truncate_prompt_tokens": 8}


@pytest.mark.slow
def test_a_burst_of_forced_calls_with_many_tools_is_accepted():
    model = served_model()
    # More requests than a short queue would hold, and one that only the last tier can compile.
    counts = [64] * 80 + [1024]

    async def scenario():
        requests = [
            forced_call([tool(f"t{number}_{index}") for index in range(count)])
            for number, count in enumerate(counts)
        ]
        return await asyncio.gather(
            *(check_request_async(model, **request) for request in requests)
        )

    grammars = {checked.worker_request(0).constraint.grammar for checked in asyncio.run(scenario())}
    assert len(grammars) == len(counts)


def test_tools_are_compiled_together_even_if_they_are_strict(monkeypatch):
    compiled = []
    compile_one = grammar_probe._compile
    monkeypatch.setattr(
        grammar_probe, "_compile", lambda *args: compiled.append(1) or compile_one(*args)
    )
    strict = [tool(f"t{index}", strict=True) for index in range(50)]
    loose = tool("loose", tags={"type": "array", "uniqueItems": True})
    for tools, compilations in ((strict, 1), ([*strict, loose], 2)):
        compiled.clear()
        grammars = check_request(served_model(), **forced_call(tools)).structure.grammars
        assert grammar_probe._probe(grammars, LLTokenizer("byte")) == CompileResult()
        assert len(compiled) == compilations


@pytest.mark.parametrize(
    ("culprit", "cause"),
    [
        (tool("bad", strict=True, tags={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (tool("bad", size={"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
    ],
)
def test_the_tool_that_cannot_be_enforced_is_named_among_many(culprit, cause):
    tools = [
        tool(f"t{index}", strict=True, day={"type": "string", "format": f"unknown{index}"})
        for index in range(80)
    ]
    tools.insert(0, tool("loose", tags={"type": "array", "uniqueItems": True}))
    tools.insert(67, culprit)
    with pytest.raises(RequestError, match=f"the tool 'bad' cannot be enforced: .*{cause}"):
        check_request(served_model(), **forced_call(tools))


@pytest.mark.slow
def test_a_worker_compiles_a_cheap_grammar_while_expensive_ones_wait(monkeypatch):
    model = served_model()

    def submit(name, regex):
        sampling = {"structured_output": {"regex": regex}}
        request = check_request(model, text="Go", sampling=sampling).worker_request(0)
        request.id = name
        return worker_pb2.Command(submit={"request": request})

    # There are more of these than the worker has threads for cheap grammars.
    slow = [submit(f"slow{n}", r"\w*" * 400 + f"slow{n}") for n in range(3)]
    quick = submit("quick", "a|b")
    masks = Masks(byte_tokenizer().to_str(), 258, [257])
    prepare = masks.prepare
    may_finish = threading.Event()

    def held_up(text):
        assert "slow" not in text or may_finish.wait(60)
        return prepare(text)

    monkeypatch.setattr(masks, "prepare", held_up)

    async def scenario():
        passed_on = asyncio.Queue()
        gate = GrammarGate(masks, lambda command, _: passed_on.put_nowait(command))
        for command in (*slow, quick):
            gate.handle(command)
        try:
            assert await asyncio.wait_for(passed_on.get(), 30) == quick
        finally:
            may_finish.set()
        names = {(await passed_on.get()).submit.request.id for _ in slow}
        assert names == {f"slow{n}" for n in range(3)}

    asyncio.run(scenario())


def test_a_worker_follows_a_resumed_reply_before_any_step_and_a_short_one_first(monkeypatch):
    masks = Masks(byte_tokenizer().to_str(), 258, [257])
    monkeypatch.setattr(grammars, "_SLICE_S", 1e-5)
    (letter,) = byte_tokenizer().encode("a").ids
    constraint = {"grammar": grammar.assemble("start: /a+/", {})}

    def submit(name, length):
        request = {"id": name, "constraint": constraint, "resumed": [letter] * length}
        return worker_pb2.Command(submit={"request": request})

    async def scenario():
        passed_on = asyncio.Queue()
        gate = GrammarGate(masks, lambda *forwarded: passed_on.put_nowait(forwarded))
        gate.handle(submit("endless", 1_000_000))
        gate.handle(submit("short", 50))
        command, state = await asyncio.wait_for(passed_on.get(), 60)
        gate.close()
        assert command.submit.request.id == "short"
        assert state.num_consumed_tokens == 50

    asyncio.run(scenario())


@pytest.fixture
def busy_queue():
    """A queue whose thread is held up until the test sets the event."""
    queue = WorkQueue("test", Capacity(jobs=5, held_bytes=100, refusal="Full."))
    began = threading.Event()
    release = threading.Event()
    queue.submit(lambda: began.set() or release.wait(60), cost=0)
    assert began.wait(60)
    yield queue, release
    release.set()


def test_the_newest_the_oldest_and_the_cheapest_job_take_turns(busy_queue):
    queue, release = busy_queue
    order = []
    jobs = [queue.submit(lambda c=cost: order.append(c), cost) for cost in (7, 8, 1, 9, 6, 5)]
    release.set()
    wait(jobs)
    assert order[:3] == [5, 7, 1]
    assert sorted(order) == [1, 5, 6, 7, 8, 9]


def test_a_full_queue_refuses_the_largest_job_at_once(busy_queue):
    queue, release = busy_queue
    large, small, newcomer = (queue.submit(int, 0, held) for held in (60, 30, 20))
    with pytest.raises(OverloadedError, match="Full"):
        large.result(timeout=0)
    assert small.cancel()
    equals = [queue.submit(int, 0, 20) for _ in range(5)]
    assert [job.done() for job in equals] == [False] * 4 + [True]
    accepted_earlier = queue.submit(int, 0)
    release.set()
    assert newcomer.result(60) == accepted_earlier.result(60) == 0

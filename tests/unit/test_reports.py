"""A worker's outputs reach each router in order, however many steps share a report."""

import asyncio
import random

from kvrelay.engine.request import Finish, Output, StepOutputs, Token
from kvrelay.services.telemetry.stopwatch import Stopwatch
from kvrelay.services.worker.sessions import OpenRequests, RouterSession


def open_requests(session_of):
    requests = OpenRequests(Stopwatch("decode"), on_close=lambda: None)
    for request_id, session in session_of.items():
        requests.open(request_id, session, load=1)
    return requests


async def next_report(session):
    session.report()
    return await anext(aiter(session))


def tokens_in(report):
    """Returns pairs of request and token, in the order in which a router reads them."""
    plain = zip(report.request_ids, report.token_ids, strict=True)
    return [*plain, *((output.request_id, output.token.id) for output in report.outputs)]


def test_plain_tokens_travel_as_arrays_to_their_own_router():
    async def scenario():
        left = RouterSession("left")
        right = RouterSession("right")
        requests = open_requests({"a": left, "b": right, "c": left, "cancelled": left})
        requests.close("cancelled")
        requests.deliver_step(StepOutputs(["a", "b", "cancelled", "c", "c"], [1, 2, 3, 4, 5]))
        return await next_report(left), await next_report(right)

    left, right = asyncio.run(scenario())
    assert tokens_in(left) == [("a", 1), ("c", 4), ("c", 5)]
    assert tokens_in(right) == [("b", 2)]
    assert not left.outputs
    assert not right.outputs


def test_each_request_keeps_its_order_when_steps_share_a_report():
    steps = 200
    request_ids = ["a", "b", "c"]
    rng = random.Random(0)

    async def scenario():
        session = RouterSession("router")
        requests = open_requests(dict.fromkeys(request_ids, session))
        received = []
        for step in range(steps):
            is_last = step == steps - 1
            outputs = StepOutputs()
            for request_id in request_ids:
                if step == 0 or is_last or rng.random() < 0.1:
                    finish = Finish.LENGTH if is_last else None
                    outputs.detailed.append(Output(request_id, Token(step), finish, 0))
                else:
                    outputs.request_ids.append(request_id)
                    outputs.token_ids.append(step)
            requests.deliver_step(outputs)
            if is_last or rng.random() < 0.3:
                received += tokens_in(await next_report(session))
        assert not requests
        return received

    received = asyncio.run(scenario())
    for request_id in request_ids:
        assert [token for owner, token in received if owner == request_id] == list(range(steps))

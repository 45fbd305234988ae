"""What a router counts and logs as a move, when a draining worker has paused a stream."""

import pytest

from kvrelay.config.faults import RoutingOptions
from kvrelay.directory.index import BlockIndex
from kvrelay.proto.v1 import inference_pb2, worker_pb2
from kvrelay.services.router.routing.handovers import begin_drain
from kvrelay.services.router.routing.requests import ParentRequest
from kvrelay.services.router.workers.choice import Choice
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.router.workers.transport import ChoiceDispatcher, GrpcTransport, read_report
from kvrelay.services.runtime.fingerprint import PROTOCOL_VERSION
from support.frontend import check_request, served_model

MAX_MODEL_LEN = 1024


def join(dispatcher, name):
    description = worker_pb2.Description(
        id=name,
        role="decode",
        model=inference_pb2.ModelInfo(max_model_len=MAX_MODEL_LEN),
        fingerprint={"protocol": PROTOCOL_VERSION},
        transfers_kv=True,
    )
    worker = WorkerClient(name, description, stub=None, is_listed=False)
    worker.read_heartbeat(worker_pb2.Report(room={"tokens": MAX_MODEL_LEN, "requests": 1}))
    dispatcher.on_worker_joined(worker)
    return worker


def report_first_token(dispatcher, choice):
    attempt = choice.attempt
    names = {"request_id": attempt.id}
    report = worker_pb2.Report(outputs=[names | {"token": {"id": 1}}], timings=[names])
    read_report(dispatcher, attempt.decode, report)


@pytest.mark.parametrize(("successor_is_lost", "moves"), [(False, 1), (True, 0)])
def test_a_stream_has_moved_only_if_it_goes_on_in_another_worker(successor_is_lost, moves):
    dispatcher = ChoiceDispatcher(
        GrpcTransport(), RoutingOptions(), directory_index=BlockIndex(), has_listed_workers=False
    )
    leaving = join(dispatcher, "leaving")
    parent = ParentRequest(
        model_name="", identity=leaving.identity, settings=leaving.settings, arrived_at_s=0
    )
    request = check_request(served_model(), MAX_MODEL_LEN, token_ids={"ids": [1, 2, 3]})
    choice = Choice(request, 0, parent)
    dispatcher.submit(choice)
    report_first_token(dispatcher, choice)

    begin_drain(leaving, now_s=0, grace_s=20)
    successor = join(dispatcher, "successor")
    read_report(dispatcher, leaving, worker_pb2.Report(paused=[choice.attempt.id]))
    read_report(dispatcher, successor, worker_pb2.Report(expecting=[choice.attempt.id]))
    if successor_is_lost:
        dispatcher.on_worker_lost(successor, "it was killed")
    assert choice.attempt.decode is (leaving if successor_is_lost else successor)
    report_first_token(dispatcher, choice)
    assert choice.timeline.migrations == dispatcher.counts.migrations == moves
    assert dispatcher.counts.handovers == moves

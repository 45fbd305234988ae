"""Translates between the dispatcher, which is pure, and the messages of worker.proto."""

from collections import defaultdict
from time import monotonic

from kvrelay.engine.request import Finish
from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2
from kvrelay.services.router.routing.attempts import attempt_of
from kvrelay.services.router.routing.dispatcher import Dispatcher
from kvrelay.services.router.routing.requests import Attempt, Holder, Holders
from kvrelay.services.router.workers.audits import Audits
from kvrelay.services.router.workers.choice import Choice
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.telemetry import metrics

ChoiceDispatcher = Dispatcher[WorkerClient, Choice]

_FINISHES = {
    inference_pb2.FINISH_REASON_STOP: Finish.STOP,
    inference_pb2.FINISH_REASON_LENGTH: Finish.LENGTH,
}


class GrpcTransport:
    """Carries out the dispatcher's decisions, as commands to workers and events for clients."""

    audits: Audits | None = None  # They need the dispatcher, and so are set after it is made.

    def submit_to_decode(self, request: Choice, attempt: Attempt[WorkerClient]) -> None:
        command = worker_pb2.Command()
        request.write_attempt(attempt, command.submit.request)
        command.submit.peer_id = attempt.prefill.id if attempt.prefill else ""
        command.submit.max_local_tokens = attempt.max_local_prefill
        command.submit.load = 1  # A decode worker's load is counted in requests.
        if attempt.resumes_in_place:
            command.submit.replaces = attempt.replaces
        _name_holders(command.submit, attempt.decode_holders)
        if self.audits:
            self.audits.mark_for_decode(request, attempt, command.submit)
        attempt.decode.commands.put(command)

    def submit_to_prefill(self, request: Choice, attempt: Attempt[WorkerClient]) -> None:
        assert attempt.prefill is not None
        command = worker_pb2.Command()
        request.write_attempt(attempt, command.submit.request)
        command.submit.peer_id = attempt.decode.id
        command.submit.peer_address = attempt.decode.address
        command.submit.load = attempt.prefill_tokens
        command.submit.replaces = attempt.replaces
        _name_holders(command.submit, attempt.prefill_holders)
        if self.audits:
            self.audits.mark_for_prefill(attempt, command.submit)
        attempt.prefill.commands.put(command)

    def cancel(self, worker: WorkerClient, attempt_id: str) -> None:
        worker.commands.put(worker_pb2.Command(cancel=attempt_id))

    def pause(self, worker: WorkerClient, attempt_id: str) -> None:
        worker.commands.put(worker_pb2.Command(pause=attempt_id))

    def fail(self, request: Choice, error: Exception) -> None:
        request.events.put_nowait(error)

    def end_at_length(self, request: Choice) -> None:
        request.events.put_nowait(inference_pb2.FINISH_REASON_LENGTH)


def _name_holders(submit: worker_pb2.Submit, holders: Holders[WorkerClient]) -> None:
    if holders.best:
        _write_holder(holders.best, submit.holder)
    if holders.fallback:
        _write_holder(holders.fallback, submit.fallback_holder)


def _write_holder(holder: Holder[WorkerClient], message: worker_pb2.Holder) -> None:
    message.id = holder.worker.id
    message.address = holder.worker.address
    message.tokens = holder.tokens


def read_report(
    dispatcher: ChoiceDispatcher, worker: WorkerClient, report: worker_pb2.Report
) -> None:
    """Tells the dispatcher what a worker has reported about the attempts that are still open."""
    for attempt_id in report.expecting:
        if choice := dispatcher.request_of(attempt_id):
            dispatcher.on_decode_ready(choice)
    for attempt_id in report.released:
        if choice := dispatcher.request_of(attempt_id):
            dispatcher.on_prefill_released(choice)
    for timing in report.timings:
        choice = dispatcher.request_of(timing.request_id)
        if choice and not attempt_of(choice).resumes_in_place:  # A timing would count as a move.
            choice.timeline.timing = timing
    if report.token_ids:
        _read_plain_tokens(dispatcher, report)
    for output in report.outputs:
        if choice := dispatcher.request_of(output.request_id):
            _read_output(dispatcher, worker, choice, output)
    for attempt_id in report.abandoned:
        if choice := dispatcher.request_of(attempt_id):
            dispatcher.on_handoff_failed(choice)
    for attempt_id in report.paused:
        if choice := dispatcher.request_of(attempt_id):
            dispatcher.on_paused(choice)


def _read_plain_tokens(dispatcher: ChoiceDispatcher, report: worker_pb2.Report) -> None:
    tokens_by_attempt = defaultdict[str, list[int]](list)
    for attempt_id, token_id in zip(report.request_ids, report.token_ids, strict=True):
        tokens_by_attempt[attempt_id].append(token_id)

    now_s = monotonic()
    delivered = 0
    for attempt_id, token_ids in tokens_by_attempt.items():
        if choice := dispatcher.request_of(attempt_id):
            for token_id in token_ids:
                dispatcher.on_token(choice, token_id, finish=None)
            choice.deliver_plain_tokens(token_ids, now_s)
            delivered += len(token_ids)
    metrics.generated_tokens.inc(delivered)


def _read_output(
    dispatcher: ChoiceDispatcher,
    worker: WorkerClient,
    choice: Choice,
    output: generation_pb2.Output,
) -> None:
    if not output.error:
        worker_finish = _FINISHES.get(output.finish_reason)
        client_finish = dispatcher.on_token(choice, output.token.id, worker_finish)
        if client_finish is not worker_finish:
            output.ClearField("finish_reason")  # The reply goes on in a worker with more room.
    elif output.is_transient and dispatcher.on_no_room(choice):
        return  # The request has migrated, so its client never sees the error.
    else:
        dispatcher.finish(choice, cancel=False)
    choice.deliver(output, worker.id)

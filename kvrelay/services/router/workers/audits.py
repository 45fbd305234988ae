"""Translates between the auditor, which is pure, and workers' messages, the log and /cluster."""

import logging
import random
from array import array
from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from kvrelay.engine.batch import NO_TOKEN
from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2
from kvrelay.services.router.routing.audits.auditor import Auditor, Mismatch, Picker
from kvrelay.services.router.routing.audits.evidence import Evidence, PagePlace
from kvrelay.services.router.routing.audits.purges import Order
from kvrelay.services.router.routing.audits.verdicts import Side
from kvrelay.services.router.routing.dispatcher import Dispatcher
from kvrelay.services.router.routing.requests import Attempt
from kvrelay.services.router.workers.choice import Choice
from kvrelay.services.router.workers.client import WorkerClient

_RECENT_MISMATCHES = 16
_MOST_LINES_A_MINUTE = 20
_VERDICTS = {
    Side.SERVED: "The reply that was served was wrong.",
    Side.REPLAY: "The reply that was served was right, and its replay was wrong.",
    Side.UNKNOWN: "No further run settled which side was wrong.",
}

logger = logging.getLogger(__name__)


class _AuditedRequest(NamedTuple):
    client_request_id: str
    message: generation_pb2.Request


class _MismatchLog:
    """One wrong page can spoil every reply. So this logs only the first lines of each minute."""

    def __init__(self) -> None:
        self._lines = 0
        self._minute_ends_at_s = 0.0

    def write(self, line: str, *, is_vital: bool = False) -> None:
        if not is_vital:
            self._lines += 1
        if is_vital or self._lines <= _MOST_LINES_A_MINUTE:
            logger.error("%s", line)

    def tick(self, now_s: float) -> None:
        if now_s < self._minute_ends_at_s:
            return
        left_out = self._lines - _MOST_LINES_A_MINUTE
        if left_out > 0:
            logger.error("%d more lines about audit mismatches were left out.", left_out)
        self._lines = 0
        self._minute_ends_at_s = now_s + 60


class Audits:
    """A router's audits. It is also the auditor's transport."""

    def __init__(self, dispatcher: Dispatcher[WorkerClient, Choice], fraction: float) -> None:
        self._fraction = fraction
        placements = (dispatcher.placer.recent, dispatcher.placer.expected)
        self._auditor = Auditor[WorkerClient, _AuditedRequest](
            self, dispatcher.registry, placements, Picker(fraction, random.Random())
        )
        self._recent_mismatches = deque[inference_pb2.AuditMismatch](maxlen=_RECENT_MISMATCHES)
        self._log = _MismatchLog()
        self._last_advice = ""

    # The router calls these.

    def mark_for_decode(
        self, choice: Choice, attempt: Attempt[WorkerClient], submit: worker_pb2.Submit
    ) -> None:
        """Decides whether an attempt is audited, and says so in its otherwise complete command."""
        if not self._auditor.picks(choice, attempt):
            return
        message = submit.request
        self._auditor.begin(
            choice,
            attempt,
            _AuditedRequest(choice.client_request_id, message),
            message_bytes=message.ByteSize(),
            cache_salt=message.cache_salt,
        )
        self._mark(attempt.id, attempt.decode, submit)

    def mark_for_prefill(self, attempt: Attempt[WorkerClient], submit: worker_pb2.Submit) -> None:
        assert attempt.prefill is not None
        self._mark(attempt.id, attempt.prefill, submit)

    def _mark(self, attempt_id: str, worker: WorkerClient, submit: worker_pb2.Submit) -> None:
        if self._auditor.is_audited(attempt_id):
            submit.is_audited = True
            for worker_id in filter(None, (worker.id, submit.holder.id)):
                self._auditor.add_contributor(attempt_id, worker_id)

    def read_report(self, worker: WorkerClient, report: worker_pb2.Report) -> None:
        for message in report.evidence:
            self._auditor.on_evidence(worker, message.request_id, _decode_evidence(message))
        for answer in report.purged:
            self._auditor.purges.on_answer(worker, answer.id, has_dropped=answer.has_dropped)

    def tick(self, now_s: float) -> None:
        self._auditor.tick(now_s)
        self._log.tick(now_s)

    def counts(self) -> inference_pb2.AuditCounts:
        counts = self._auditor.counts
        return inference_pb2.AuditCounts(
            fraction=self._fraction,
            open=self._auditor.open_count,
            matched=counts.matched,
            mismatched=counts.mismatched,
            skipped=counts.skipped,
            recent_mismatches=self._recent_mismatches,
        )

    # The auditor calls these, as its transport.

    def replay(
        self, worker: WorkerClient, run_id: str, message: _AuditedRequest, served: Evidence
    ) -> None:
        command = worker_pb2.Command()
        request = command.submit.request
        request.CopyFrom(message.message)
        request.id = run_id
        request.is_replay = True
        request.ClearField("parent_id")
        request.sampling.max_tokens = len(request.resumed) + len(served.tokens)
        # Prompt logprobs matter only if they may be why the reply has failed.
        if served.tokens[-1] != NO_TOKEN:
            request.sampling.ClearField("prompt_logprobs")
        worker.commands.put(command)

    def cancel(self, worker: WorkerClient, run_id: str) -> None:
        worker.commands.put(worker_pb2.Command(cancel=run_id))

    def pause_and_drop(
        self, worker: WorkerClient, purge_id: int, order: Order, block_hashes: Sequence[bytes]
    ) -> None:
        purge = worker_pb2.Purge(
            id=purge_id,
            block_hashes=block_hashes,
            must_drop=order is not Order.DROP_IF_HELD,
            must_stop_storing=order is Order.DROP_AND_STOP_STORING,
            must_exit=order is Order.DROP_AND_EXIT,
        )
        worker.commands.put(worker_pb2.Command(purge=purge))

    def resume(self, worker: WorkerClient, purge_id: int) -> None:
        worker.commands.put(worker_pb2.Command(end_purge=purge_id))

    def suspect(self, request_id: str, message: _AuditedRequest, words: str) -> None:
        self._log.write(
            f"Audit mismatch {request_id}, in request {message.client_request_id!r}: {words}. "
            "A third run is to say which side was wrong."
        )

    def report(self, mismatch: Mismatch) -> None:
        advice = _advice(mismatch)
        self._log.write(
            f"Audit mismatch {mismatch.request_id}: {_VERDICTS[mismatch.verdict.wrong_side]} "
            "Cached pages were dropped from every tier of "
            f"{', '.join(mismatch.dropped) or 'no worker'}.{advice}",
            is_vital=advice not in ("", self._last_advice),
        )
        self._last_advice = advice or self._last_advice
        self._recent_mismatches.append(
            inference_pb2.AuditMismatch(
                request_id=mismatch.request_id,
                time=datetime.now(UTC).isoformat(timespec="seconds"),
                served_by=mismatch.served_by,
                replayed_by=mismatch.replayed_by,
                difference=mismatch.difference,
                wrong_side=mismatch.verdict.wrong_side.value,
                dropped=mismatch.dropped,
                faulty=mismatch.verdict.faulty,
            )
        )


def _advice(mismatch: Mismatch) -> str:
    faulty = mismatch.verdict.faulty
    if not faulty:
        return ""
    if set(faulty) <= set(mismatch.stopped):
        remedy = "It was told to exit, so that it is restarted. If this recurs, take its host out."
    else:
        remedy = f"Restart {' and '.join(faulty)}. If this recurs, take the bad host out."
    return (
        f" {' or '.join(faulty)} computes wrong bits with no cache, so its hardware or its weights"
        f" in memory are bad. {remedy}"
    )


def _decode_evidence(message: worker_pb2.Evidence) -> Evidence | None:
    if not message.tokens:
        return None
    places = map(PagePlace, message.page_groups, message.page_ends)
    return Evidence(
        tokens=array("i", message.tokens),
        logprob_bits=array("I", message.logprob_bits),
        checksums=dict(zip(places, message.page_checksums, strict=True)),
    )

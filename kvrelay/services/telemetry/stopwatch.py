"""How long a worker spends on each prompt. Only durations leave it, so no clocks need to agree."""

from dataclasses import dataclass
from time import monotonic

from kvrelay.engine.batch import ScheduledBatch
from kvrelay.proto.v1 import worker_pb2


@dataclass
class _PromptTimes:
    first_step_began_s: float = 0.0
    last_step_ended_s: float = 0.0
    writes_in_flight: int = 0
    writing_since_s: float = 0.0
    write_s: float = 0.0
    size_bytes: int = 0
    senders_timing: worker_pb2.Timing | None = None


class Stopwatch:
    """Follows a request from `open` until its first token's timing is taken, or until `close`."""

    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        self._prompts: dict[str, _PromptTimes] = {}

    def open(self, request_id: str) -> None:
        self._prompts[request_id] = _PromptTimes()

    def close(self, request_id: str) -> None:
        self._prompts.pop(request_id, None)

    def step_began(self, batch: ScheduledBatch) -> None:
        for prompt in self._prompts_in(batch):
            if not prompt.first_step_began_s:
                prompt.first_step_began_s = monotonic()

    def step_ended(self, batch: ScheduledBatch) -> None:
        for prompt in self._prompts_in(batch):
            prompt.last_step_ended_s = monotonic()

    def write_began(self, request_id: str) -> None:
        if prompt := self._prompts.get(request_id):
            if not prompt.writes_in_flight:
                prompt.writing_since_s = monotonic()
            prompt.writes_in_flight += 1

    def write_ended(self, request_id: str, size_bytes: int) -> None:
        if prompt := self._prompts.get(request_id):
            prompt.writes_in_flight -= 1
            prompt.size_bytes += size_bytes
            if not prompt.writes_in_flight:
                prompt.write_s += monotonic() - prompt.writing_since_s

    def adopt(self, request_id: str, timing: worker_pb2.Timing) -> None:
        """Takes the figures of the worker that computed the prompt, in place of its own."""
        if prompt := self._prompts.get(request_id):
            prompt.senders_timing = timing

    def take(self, request_id: str) -> worker_pb2.Timing | None:
        """Returns a request's timing the first time that it is asked for, and None afterwards."""
        prompt = self._prompts.pop(request_id, None)
        if prompt is None:
            return None
        if prompt.senders_timing:
            return prompt.senders_timing
        was_computed = prompt.last_step_ended_s > 0
        return worker_pb2.Timing(
            request_id=request_id,
            worker=self._worker_id,
            compute_s=prompt.last_step_ended_s - prompt.first_step_began_s,
            flush_s=monotonic() - prompt.last_step_ended_s if was_computed else 0.0,
            write_s=prompt.write_s,
            size_bytes=prompt.size_bytes,
        )

    def _prompts_in(self, batch: ScheduledBatch) -> list[_PromptTimes]:
        if not self._prompts:
            return []
        request_ids = (scheduled.request_id for scheduled in batch)
        return [self._prompts[each] for each in request_ids if each in self._prompts]

"""How long a worker spends on each prompt. Only durations leave it, so no clocks need agree."""

from dataclasses import dataclass
from time import monotonic

from kvrelay.engine.batch import ScheduledBatch
from kvrelay.proto.v1 import worker_pb2


@dataclass
class _Prompt:
    began_s: float = 0.0
    computed_s: float = 0.0
    writes: int = 0  # in flight
    writing_since_s: float = 0.0
    write_s: float = 0.0
    size_bytes: int = 0
    handed_over: worker_pb2.Timing | None = None


class Stopwatch:
    """Follows a request from `open` until its first token is taken, or until `close`."""

    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        self._prompts: dict[str, _Prompt] = {}

    def open(self, request_id: str) -> None:
        self._prompts[request_id] = _Prompt()

    def close(self, request_id: str) -> None:
        self._prompts.pop(request_id, None)

    def step_began(self, plan: ScheduledBatch) -> None:
        for prompt in self._among(plan):
            prompt.began_s = prompt.began_s or monotonic()

    def step_ended(self, plan: ScheduledBatch) -> None:
        for prompt in self._among(plan):
            prompt.computed_s = monotonic()

    def write_began(self, request_id: str) -> None:
        if prompt := self._prompts.get(request_id):
            if not prompt.writes:
                prompt.writing_since_s = monotonic()
            prompt.writes += 1

    def write_ended(self, request_id: str, size_bytes: int) -> None:
        if prompt := self._prompts.get(request_id):
            prompt.writes -= 1
            prompt.size_bytes += size_bytes
            if not prompt.writes:
                prompt.write_s += monotonic() - prompt.writing_since_s

    def adopt(self, request_id: str, timing: worker_pb2.Timing) -> None:
        """Takes a prefill worker's figures in place of its own."""
        if prompt := self._prompts.get(request_id):
            prompt.handed_over = timing

    def take(self, request_id: str) -> worker_pb2.Timing | None:
        if (prompt := self._prompts.pop(request_id, None)) is None:
            return None
        return prompt.handed_over or worker_pb2.Timing(
            request_id=request_id,
            worker=self._worker_id,
            compute_s=prompt.computed_s - prompt.began_s,
            flush_s=monotonic() - prompt.computed_s if prompt.computed_s else 0.0,
            write_s=prompt.write_s,
            size_bytes=prompt.size_bytes,
        )

    def _among(self, plan: ScheduledBatch) -> list[_Prompt]:
        if not self._prompts:
            return []
        return [p for chunk in plan if (p := self._prompts.get(chunk.request_id))]

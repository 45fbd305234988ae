"""Where one reply's time went, on the router's clock."""

from dataclasses import dataclass
from time import monotonic

from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2
from kvrelay.services.telemetry import metrics

TIME_DECIMALS = 6  # Times are reported to the microsecond.


@dataclass
class Stage:
    name: str  # queue, prefill, transfer or decode
    began_s: float
    ended_s: float
    worker: str = ""
    size_bytes: int = 0

    @property
    def duration_s(self) -> float:
        return self.ended_s - self.began_s


class Timeline:
    """The stages of one reply, which follow each other without a gap.

    A reply that migrates to another worker goes through the stages again.

    Workers report how long they computed and wrote. Whatever else came before a worker's first
    token counts as queue: input processing, the wait for pages, the network, a failed attempt.
    """

    def __init__(self, prompt_tokens: int, *, is_resumed: bool = False) -> None:
        """A resumed reply began on another router, which has counted its prompt and first token."""
        self._is_resumed = is_resumed
        self.stages: list[Stage] = []
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.began_s = monotonic()
        self.first_token_s: float | None = None  # counted from began_s
        # The router sets this when a worker reports a prefill. The next token starts new stages.
        self.timing: worker_pb2.Timing | None = None

    @property
    def migrations(self) -> int:
        decode_stages = [stage for stage in self.stages if stage.name == "decode"]
        return max(0, len(decode_stages) - 1)

    def note(self, output: generation_pb2.Output, decode_worker: str) -> None:
        """Records that a token has arrived, here and in the metrics."""
        if output.error:
            return
        now_s = monotonic()
        if self.completion_tokens:
            metrics.token_gap.observe(now_s - self.stages[-1].ended_s)
        else:
            self._note_first_token(output.cached_tokens, now_s)
        if self.timing or not self.stages:
            self._add_stages(self.timing or worker_pb2.Timing(), decode_worker, now_s)
            self.timing = None
        self.stages[-1].ended_s = now_s
        self.completion_tokens += 1
        metrics.generated_tokens.inc()

    def note_plain_tokens(self, count: int, now_s: float) -> None:
        """Records tokens after a worker's first. The caller updates `generated_tokens`."""
        decode = self.stages[-1]
        for _ in range(count):
            metrics.token_gap.observe(now_s - decode.ended_s)
            decode.ended_s = now_s
        self.completion_tokens += count

    def describe(self) -> list[inference_pb2.Stage]:
        """Returns the stages as a client gets them, with times from the request's arrival."""
        return [
            inference_pb2.Stage(
                name=stage.name,
                start_s=round(stage.began_s - self.began_s, TIME_DECIMALS),
                duration_s=round(stage.duration_s, TIME_DECIMALS),
                worker=stage.worker,
                bytes=stage.size_bytes,
            )
            for stage in self.stages
        ]

    def _note_first_token(self, cached_tokens: int, now_s: float) -> None:
        self.first_token_s = now_s - self.began_s
        self.cached_tokens = cached_tokens
        if self._is_resumed:
            return
        metrics.first_token.observe(self.first_token_s)
        metrics.prompt_tokens.inc(self.prompt_tokens)
        metrics.cached_tokens.inc(self.cached_tokens)

    def _add_stages(self, timing: worker_pb2.Timing, decode_worker: str, now_s: float) -> None:
        """Adds the stages that led to a decode worker's first token, and opens its decode stage.

        Workers report only durations, so the boundaries are found by counting back from now.
        """
        queue_began_s = self.stages[-1].ended_s if self.stages else self.began_s
        prefill_worker = timing.worker or decode_worker
        was_handed_off = prefill_worker != decode_worker
        transfer_s = timing.flush_s if was_handed_off else 0.0
        prefill_ended_s = max(queue_began_s, now_s - transfer_s)
        prefill_began_s = max(queue_began_s, prefill_ended_s - timing.compute_s)

        queue = Stage("queue", queue_began_s, prefill_began_s)
        prefill = Stage("prefill", prefill_began_s, prefill_ended_s, prefill_worker)
        self.stages += [queue, prefill]
        metrics.queue.observe(queue.duration_s)
        metrics.prefill.observe(prefill.duration_s)
        if was_handed_off:
            transfer = Stage("transfer", prefill_ended_s, now_s, prefill_worker, timing.size_bytes)
            self.stages.append(transfer)
            metrics.transfer.observe(transfer.duration_s)
            metrics.handoff_write.observe(timing.write_s)
            metrics.handoff_bytes.inc(timing.size_bytes)
        self.stages.append(Stage("decode", now_s, now_s, decode_worker))

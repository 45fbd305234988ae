"""Runs steps on a device that works by itself, while the host launches the next step."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from kvrelay.engine.batch import PLACEHOLDER, SamplingMetadata, ScheduledBatch, ScheduledSequence
from kvrelay.engine.request import Sampling
from kvrelay.engine.runner.runner import Runner
from kvrelay.engine.sampling.device_sampler import DeviceSampler, DeviceTokens
from kvrelay.engine.sampling.rows import MaskSource
from kvrelay.engine.spec_decode.proposer import Proposer
from kvrelay.kernels.cuda.backend import TritonBackend


class DeviceForwardPass:
    """Launches forward passes, and feeds each the tokens that the one before has sampled."""

    max_steps_in_flight = 2

    def __init__(self, backend: TritonBackend) -> None:
        self.backend = backend
        self._device = backend.device
        # This says, by request id, where the last step's token lies in the back end's buffer.
        self._last_token_index: dict[str, int] = {}
        # Each of these waits for an event of the step that is being launched.
        self._events: list[Callable[[], None]] = []
        self._layers_launched = 0
        self._events_passed = 0

    def enter_thread(self) -> None:
        self._device.enter()

    def launch(self, batch: ScheduledBatch) -> Tensor:
        self._events = []
        resolved = [self._resolve_placeholder(scheduled) for scheduled in batch]
        return self.backend.launch(resolved, self._on_layer_launched)

    def end_launch(self, batch: ScheduledBatch, sampled: DeviceTokens) -> Callable[[], None]:
        self._keep_tokens_on_device(batch, sampled)
        events = [*self._events, self._device.record_event()]

        def wait() -> None:
            for wait_for_event in events:
                wait_for_event()
                self._events_passed += 1

        return wait

    def progress(self) -> int | None:
        if self._device.torch_device.type == "cpu":
            return None
        # CPU time would not do: CUDA spins while its queue is full, even behind a hung kernel.
        return self._layers_launched + self._events_passed

    def _on_layer_launched(self) -> None:
        self._events.append(self._device.record_event())
        self._layers_launched += 1

    def _resolve_placeholder(self, scheduled: ScheduledSequence) -> ScheduledSequence:
        """The embedding kernel reads the token id -1 - i as entry i of the last step's tokens."""
        if scheduled.tokens != (PLACEHOLDER,):
            return scheduled
        return replace(scheduled, tokens=(-1 - self._last_token_index[scheduled.request_id],))

    def _keep_tokens_on_device(self, batch: ScheduledBatch, sampled: DeviceTokens) -> None:
        """Copies each sequence's next token to where the next step's placeholders read it."""
        self._last_token_index = {}
        token_rows: list[int] = []
        first_row = 0
        for scheduled in batch:
            if scheduled.samples:
                self._last_token_index[scheduled.request_id] = len(token_rows)
                token_rows.append(first_row + len(scheduled.logprob_targets))
            first_row += scheduled.wanted_rows
        if not token_rows:
            return
        ids = sampled.ids_on_device()
        if len(token_rows) < len(ids):
            ids = ids[self._device.upload(np.array(token_rows))]
        self.backend.last_sampled[: len(ids)].copy_(ids)


def device_runner(
    backend: TritonBackend, masks: MaskSource | None = None, proposer: Proposer | None = None
) -> Runner:
    return Runner(DeviceForwardPass(backend), DeviceSampler(backend.device, masks), proposer)


def warm_up_sampling(runner: Runner, backend: TritonBackend) -> None:
    """Samples a full batch in the costliest way, so that a lack of memory shows at the start."""
    costliest = Sampling(max_tokens=1, temperature=1.0, top_p=0.5, presence_penalty=1.0, logprobs=1)
    on_null_pages = ScheduledSequence(
        request_id="",
        start=0,
        tokens=(0,),
        tables=((0, 0),) * len(backend.pools),
        sampling_metadata=SamplingMetadata(costliest, prompt_length=1, position=1, history=(0,)),
    )
    with backend.device.room_for("a step and its sampling", backend.working_bytes()):
        runner.submit((on_null_pages,) * backend.max_sequences).result()

"""Runs steps on a device that works by itself, while the host launches the next step."""

from collections.abc import Callable

import numpy as np

from kvrelay.engine.runner.persistent_batch import Step
from kvrelay.engine.runner.runner import Runner, SampledRows
from kvrelay.engine.sampling.device import DeviceSampler, LogitRows
from kvrelay.engine.sampling.masks import BitMask, Masks
from kvrelay.engine.spec_decode.proposer import Proposer
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.device import CudaDevice
from kvrelay.kernels.step_arrays import StepArrays

_PROMPT_ROW_DEPTH = -1
_NO_NEXT_TOKEN = -1


class DeviceDriver:
    """Launches forward passes and their sampling. Each step reads the last one's tokens there."""

    max_steps_in_flight = 2
    verifies_constrained_drafts = False

    def __init__(self, backend: TritonBackend, masks: Masks | None) -> None:
        self.backend = backend
        self.sampler = DeviceSampler(
            backend.device,
            backend.vocab_size,
            last_sampled=backend.inputs.last_sampled,
            num_rejected=backend.inputs.num_rejected,
        )
        self._device = backend.device
        self._masks = masks
        # Each of these waits for an event of the step that is being launched.
        self._events: list[Callable[[], None]] = []
        self._layers_launched = 0
        self._events_passed = 0

    def enter_thread(self) -> None:
        self._device.enter()

    def launch(
        self, step: Step, wait_for_tokens: Callable[[], object]
    ) -> Callable[[], SampledRows]:
        for each in step.admitted:
            self.sampler.admit(each.slot, each.sampling, each.prompt_length, each.tokens)
        logits, batch = self.backend.launch_step(step.arrays, self._on_layer_launched)
        # The device has the forward pass to work on, so the masks cost it no time.
        masks = self._compute_masks(step, wait_for_tokens)
        sampled = None
        if step.num_rows:
            positions = batch.positions.index_select(0, batch.sampled_rows[: step.num_rows])
            sampled = self.sampler.launch(logits, positions, _logit_rows(step), masks)
        wait_for_step = self._end_launch()

        def collect() -> SampledRows:
            wait_for_step()
            if sampled is None:
                return SampledRows((), {})
            return SampledRows(sampled.ids().tolist(), sampled.with_logprobs())

        return collect

    def follow(self, arrays: StepArrays) -> Callable[[], None]:
        self.backend.launch_step(arrays, self._on_layer_launched)
        return self._end_launch()

    def progress(self) -> int | None:
        if self._device.torch_device.type == "cpu":
            return None
        # CPU time would not do: CUDA spins while its queue is full, even behind a hung kernel.
        return self._layers_launched + self._events_passed

    def _compute_masks(
        self, step: Step, wait_for_tokens: Callable[[], object]
    ) -> dict[int, BitMask]:
        """Returns the masks by row. They depend on the tokens of the step before."""
        constrained = [
            span for span in step.spans if span.sequence.sampling.constraint and span.samples
        ]
        if self._masks is None or not constrained:
            return {}
        wait_for_tokens()
        masks = {}
        for span in constrained:
            mask = self._masks.allowed_bits(span.sequence.next_metadata())
            if mask is not None:
                masks[span.sampled_rows.start] = mask
        return masks

    def _on_layer_launched(self) -> None:
        self._events.append(self._device.record_event())
        self._layers_launched += 1

    def _end_launch(self) -> Callable[[], None]:
        """Returns a function that waits for the step that has just been launched."""
        self.backend.share_sampled_tokens()
        events = [*self._events, self._device.record_event()]
        self._events = []

        def wait() -> None:
            for wait_for_event in events:
                wait_for_event()
                self._events_passed += 1

        return wait


def _logit_rows(step: Step) -> LogitRows:
    slots: list[int] = []
    depths: list[int] = []
    next_tokens: list[int] = []
    for sequence, _, logprob_targets, samples, draft_tokens in step.spans:
        if logprob_targets:
            depths += [_PROMPT_ROW_DEPTH] * len(logprob_targets)
            next_tokens += logprob_targets
        if samples:
            depths += range(1 + len(draft_tokens))
            next_tokens += draft_tokens
            next_tokens.append(_NO_NEXT_TOKEN)
        slots += [sequence.slot] * (len(depths) - len(slots))
    return LogitRows(
        slots=np.array(slots, np.int32),
        depths=np.array(depths, np.int32),
        next_tokens=np.array(next_tokens, np.int32),
    )


def device_runner(
    backend: TritonBackend, masks: Masks | None = None, proposer: Proposer | None = None
) -> Runner:
    with backend.device.room_for("a step and its sampling", backend.working_bytes()):
        driver = DeviceDriver(backend, masks)
        if isinstance(backend.device, CudaDevice):
            # This compiles the sampler's kernels, so that no request waits for the compiler.
            driver.sampler.warm_up()
    return Runner(driver, proposer)

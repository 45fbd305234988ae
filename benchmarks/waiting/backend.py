"""The GPU path's device, back end and sampler, over a simulated stream."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from benchmarks.waiting.simulation import (
    FOLDER_VARIABLE,
    Integers,
    Script,
    SimulatedStream,
    allowed_token,
)
from kvrelay.engine.runner import device as device_runner
from kvrelay.engine.sampling.device import DeviceSampler, DeviceTokens, LogitRows
from kvrelay.kernels.cuda import opening
from kvrelay.kernels.cuda.backend import OnLayer, TritonBackend
from kvrelay.kernels.cuda.batch import DeviceBatch
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.step_arrays import StepArrays


@functools.cache
def _stream() -> SimulatedStream:
    return SimulatedStream(Path(os.environ[FOLDER_VARIABLE]))


class WaitingDevice(Device):
    """Runs no kernel. Its events wait for the simulated stream."""

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        pass

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        result = step()
        return lambda: result

    def record_event(self) -> Callable[[], None]:
        return _stream().record_event()


class WaitingBackend(TritonBackend):
    """Takes the same time for every step, whether that is one graph or is launched in parts."""

    def launch_step(self, step: StepArrays, on_layer: OnLayer = None) -> tuple[Tensor, DeviceBatch]:
        launched = super().launch_step(step, on_layer)
        _stream().queue_step()
        return launched


class ScriptedSampler(DeviceSampler):
    """Does all of the real sampler's work on the host, and then writes what its kernels would."""

    def __init__(
        self, device: Device, vocab_size: int, last_sampled: Tensor, num_rejected: Tensor
    ) -> None:
        super().__init__(device, vocab_size, last_sampled, num_rejected)
        self._script = Script(Path(os.environ[FOLDER_VARIABLE]))
        self._rejected_by_slot = num_rejected.numpy()

    def launch(
        self,
        logits: Tensor,
        positions: Tensor,
        rows: LogitRows,
        masks: Mapping[int, npt.NDArray[np.uint8]],
    ) -> DeviceTokens:
        sampled = super().launch(logits, positions, rows, masks)
        ids = sampled.ids()
        ids[:] = self._script.tokens_at(rows.slots, positions.numpy())
        for row, mask in masks.items():
            ids[row] = allowed_token(ids.item(row), mask)
        num_rejected = self._reject_drafts(ids, rows)
        _stream().count_tokens(len(ids) - num_rejected)
        return sampled

    def _reject_drafts(self, ids: Integers, rows: LogitRows) -> int:
        """Notes how many draft tokens each sequence loses, and returns their total."""
        self._rejected_by_slot[rows.slots] = 0
        is_wrong_draft = (rows.next_tokens >= 0) & (rows.next_tokens != ids)
        if not is_wrong_draft.any():
            return 0
        # A sequence loses its first wrong draft token, and all after that.
        rows_by_slot = np.bincount(rows.slots)
        slots = rows.slots[is_wrong_draft]
        drafts_from_here = rows_by_slot[slots] - 1 - rows.depths[is_wrong_draft]
        np.maximum.at(self._rejected_by_slot, slots, drafts_from_here)
        return int(self._rejected_by_slot[np.unique(slots)].sum())


def install() -> None:
    """Makes `--kernels triton-interpreter` open these classes."""
    torch.set_num_threads(1)  # Otherwise a pool of threads would spin after each copy.
    vars(opening).update(
        open_device=lambda dtype, gpu: WaitingDevice(dtype), TritonBackend=WaitingBackend
    )
    vars(device_runner).update(DeviceSampler=ScriptedSampler)

"""The probe for sparse attention.

Rounding decides near ties between positions, and one other pick moves a row far more than any
tolerance allows. So the device's picks are judged by their exact scores, and the reference then
attends to those same picks.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.graph.floats import FP8_MAX, Floats
from kvrelay.kernels.backend import Program
from kvrelay.kernels.cuda.backend import DummySegment
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.probe import Probe, probe_backend, random_steps, worst_row_error
from kvrelay.kernels.reference.attention import NO_POSITION
from kvrelay.kernels.reference.backend import ReferenceBackend
from kvrelay.kernels.reference.weights import Weights


@dataclass(frozen=True)
class SparseProbe(Probe):
    """Its node is latent attention with a selection. It covers that indexer too."""

    def error(self, device: Device, seed: int = 0, offload_bytes: int = 0) -> float:
        """Returns the error of the worst row's picks or of its result, whichever is larger."""
        node = self.node
        assert isinstance(node, ops.LatentAttention) and node.selection
        indexer = node.selection
        dtype = device.dtype_name
        given_picks = ops.Input("picks", indexer.top_k)
        unindexed = replace(node, selection=given_picks)  # type: ignore[arg-type]

        # The same seed gives the three programs the same tokens.
        indexer_program = replace(self, node=indexer).program(dtype)
        indexer_backend = probe_backend(indexer_program, device)
        judge = _PickJudge(indexer, indexer_program)
        picks = [
            judge.checked(step, indexer_backend.forward(step))
            for step in random_steps(indexer_program.layout, seed)
        ]

        reference_program = replace(self, node=unindexed).program(dtype)
        reference = ReferenceBackend(reference_program)
        reference_steps = random_steps(reference_program.layout, seed)
        expected = [
            reference.forward(step, {given_picks.name: step_picks})
            for step, step_picks in zip(reference_steps, picks, strict=True)
        ]

        if judge.error == np.inf:  # Attention would read wherever such picks point.
            return judge.error
        program = self.program(dtype)
        backend = probe_backend(program, device, offload_bytes)
        got = [backend.forward(step) for step in random_steps(program.layout, seed)]
        return max(judge.error, worst_row_error(np.concatenate(got), np.concatenate(expected)))


class _PickJudge:
    """Follows a probe's sequences, and scores their positions with no pages and no kernels."""

    def __init__(self, node: ops.Indexer, program: Program) -> None:
        self._node = node
        self._weights = Weights(program)
        self._kv_dtype = program.settings.kv_dtype
        self._tokens: dict[int, list[int]] = defaultdict(list)  # by the segment's place in a step
        # The most by which a position that was left out beats a pick, over the scores' RMS.
        self.error = 0.0

    def checked(self, step: Sequence[DummySegment], device_picks: Floats) -> Floats:
        """Judges a step's picks, and returns them in the form that the reference takes."""
        top_k = self._node.top_k
        picks = np.full_like(device_picks, NO_POSITION)
        row = 0
        for sequence, segment in enumerate(step):
            self._tokens[sequence] += segment.tokens
            scores = self._scores(self._tokens[sequence])
            for position in range(segment.start, len(scores)):
                if position < top_k:
                    picks[row, : position + 1] = range(position + 1)
                else:
                    picks[row] = device_picks[row]
                    self._judge(picks[row], scores[position, : position + 1])
                row += 1
        return picks

    def _judge(self, picks: Floats, scores: Floats) -> None:
        is_picked = np.isin(np.arange(len(scores)), picks)
        if is_picked.sum() != len(picks):  # Some are repeated, or are no earlier position.
            self.error = np.inf
        elif (shortfall := scores[~is_picked].max() - scores[is_picked].min()) > 0:
            self.error = max(self.error, float(shortfall / np.sqrt(np.square(scores).mean())))

    def _scores(self, tokens: list[int]) -> Floats:
        """Returns [position, key position] for a whole sequence."""
        node = self._node
        weights = self._weights
        queries, keys, head_weights = (
            weights[source.weights[0]][tokens].float() for source in node.inputs
        )
        norm = node.key_norm
        keys = functional.layer_norm(
            keys, [node.head_dim], weights[norm.weight], weights[norm.bias], norm.eps
        )
        positions = torch.arange(len(tokens))
        keys = self._as_cached(weights.rotate(keys[:, None], node.rope, positions)[:, 0])
        queries = weights.rotate(queries.view(len(tokens), node.heads, -1), node.rope, positions)
        return ((queries @ keys.T).relu() * head_weights[:, :, None]).sum(1).numpy()

    def _as_cached(self, keys: Tensor) -> Tensor:
        if self._kv_dtype == "fp8":
            return keys.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()
        return keys.to(getattr(torch, self._kv_dtype)).float()

"""Collective operations through torch.distributed, with NCCL on GPUs and Gloo on CPUs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

_ROOT_CAUSE_WAIT_S = 2.0


class Collectives:
    """The collective operations that a back end calls. `rows` is a tensor or a NumPy array."""

    def __init__(self, world_size: int) -> None:
        self.size = world_size

    def all_reduce(self, rows: Any) -> None:
        """Replaces `rows`, which are in host memory, with the sum of every rank's."""
        rows = torch.as_tensor(rows)
        if not len(rows):
            return
        # This adds in the order of the ranks. The order in Gloo's own all-reduce depends on where a
        # row lies in the batch, so a token's bits would depend on its batch.
        first, *others = self._all_gather(rows)
        rows.copy_(first)
        for other in others:
            rows += other

    def all_gather(self, rows: Any, widths: Sequence[int]) -> Tensor:
        """Returns every rank's columns side by side (an all-gather). `widths` is by rank."""
        rows = torch.as_tensor(rows)
        if not len(rows):
            return torch.empty(0, sum(widths), dtype=rows.dtype, device=rows.device)
        padding = max(widths) - rows.shape[1]  # An all-gather needs one shape on every rank.
        padded = self._all_gather(functional.pad(rows, (0, padding)).contiguous())
        shards = [shard[:, :width] for shard, width in zip(padded, widths, strict=True)]
        return torch.cat(shards, dim=1)

    def stack(self, values: Tensor) -> Tensor:
        """Returns every rank's flat tensor, as [rank, value]."""
        stacked = values.new_empty(self.size * len(values))
        with _delay_failure():
            distributed.all_gather_into_tensor(stacked, values)
        return stacked.view(self.size, -1)

    def all_to_all(self, shares: Tensor) -> Tensor:
        """Sends each rank its row of [rank, value], and returns the row that each has sent."""
        received = torch.empty_like(shares)
        with _delay_failure():
            distributed.all_to_all_single(received, shares)
        return received

    def broadcast(self, values: Tensor) -> None:
        """Replaces a tensor with rank 0's."""
        with _delay_failure():
            distributed.broadcast(values, src=0)

    def _all_gather(self, rows: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(rows) for _ in range(self.size)]
        with _delay_failure():
            distributed.all_gather(gathered, rows)
        return gathered


@contextmanager
def _delay_failure() -> Iterator[None]:
    """Holds back a collective's error, so that the rank whose failure caused it reports first."""
    try:
        yield
    except RuntimeError:
        time.sleep(_ROOT_CAUSE_WAIT_S)
        raise

"""What ranks compute together, through torch.distributed: NCCL on GPUs, and Gloo on CPUs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

_CAUSE_WAIT_S = 2.0


class Collectives:
    def __init__(self, size: int) -> None:
        self._size = size

    def sum(self, rows: Any) -> None:
        rows = torch.as_tensor(rows)
        if not len(rows):
            return
        if rows.is_cuda:
            with _after_the_cause():
                distributed.all_reduce(rows)
            return
        # In the order of the ranks. Gloo's own order depends on where a row lies in the batch.
        first, *others = self._gather(rows)
        rows.copy_(first)
        for other in others:
            rows += other

    def join(self, rows: Any, widths: Sequence[int]) -> Tensor:
        rows = torch.as_tensor(rows)
        if not len(rows):
            return torch.empty(0, sum(widths), dtype=rows.dtype, device=rows.device)
        parts = self._gather(functional.pad(rows, (0, max(widths) - rows.shape[1])).contiguous())
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def _gather(self, rows: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(rows) for _ in range(self._size)]
        with _after_the_cause():
            distributed.all_gather(parts, rows)
        return parts


@contextmanager
def _after_the_cause() -> Iterator[None]:
    """A collective fails because some rank has, and that rank's cause is the one to report."""
    try:
        yield
    except RuntimeError:
        time.sleep(_CAUSE_WAIT_S)
        raise

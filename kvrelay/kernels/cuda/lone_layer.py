"""One layer on the device, with random weights and pools of its own.

Tuning and the check of exactness run on such layers, before the model is loaded. So they cannot
touch the model's KV pools, and they call no collective that another rank would have to join.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, PROMPT_CHUNK_TOKENS, KvGroup, StateGroup
from kvrelay.kernels.cuda.backend import DummySegment, TritonBackend
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.probe import UNWRITTEN_BYTE, Probe
from kvrelay.kernels.cuda.tiles import cdiv

_MAX_CONTEXT_TOKENS = 65_536  # of all the sequences of a decode step together


@dataclass(frozen=True)
class StepSizes:
    """How large the steps are that a layer is tried on."""

    max_rows: int
    max_sequences: int
    context_tokens: int = 1024  # of each sequence, in a decode step that is timed
    # About how long the prompt is whose bits are compared. It is a multiple of a prompt chunk.
    prompt_tokens: int = 2048

    def context_of_each(self, sequences: int) -> int:
        """Returns the length of each sequence in a decode step of this many, in whole pages."""
        tokens = min(self.context_tokens, _MAX_CONTEXT_TOKENS // sequences)
        return max(1, tokens // PAGE_TOKENS) * PAGE_TOKENS


class LoneLayer:
    """Runs steps through a probe's node. `count` says how many such nodes the model has."""

    def __init__(self, probe: Probe, device: Device, sizes: StepSizes, count: int = 1) -> None:
        sizes = replace(sizes, prompt_tokens=_prompt_tokens_for(probe.node, sizes))
        self.probe = probe
        self.device = device
        self.sizes = sizes
        self.count = count
        self.group = probe.node.cache_spec
        self.has_state = isinstance(self.group, StateGroup)

        # The check of exactness adds short sequences to its long one, and a few prompt chunks.
        sequences = sizes.max_sequences + 2
        short_tokens = sequences * PAGE_TOKENS + 8 * PROMPT_CHUNK_TOKENS
        max_tokens = max(sizes.max_rows, sizes.context_tokens, sizes.prompt_tokens + short_tokens)
        context_tokens = min(_MAX_CONTEXT_TOKENS, sizes.max_sequences * sizes.context_tokens)
        kv_pages = cdiv(max(max_tokens, context_tokens), PAGE_TOKENS)
        self.pages = range(1, 1 + (2 * sequences if self.has_state else kv_pages))

        program = probe.program(device.dtype_name)
        settings = replace(
            program.settings,
            pages=(len(self.pages),) * len(program.layout.groups),
            max_positions=max_tokens,
            max_tokens=max_tokens,
        )
        self._backend = TritonBackend(replace(program, settings=settings), device, sequences)

    def run(self, segments: Sequence[DummySegment]) -> Tensor:
        """Launches a step, and returns a row for each token. It is valid until the next step."""
        return self._backend.launch(segments)

    def segment(
        self, start: int, tokens: Sequence[int], pages: Sequence[int], *, is_reply: bool
    ) -> DummySegment:
        """`pages` are those of the whole sequence. A state has the one to read and to write."""
        table = list(pages)
        if isinstance(self.group, KvGroup):
            released = self.group.first_page(start)
            table[:released] = [0] * released
        tables = [table] * len(self._backend.pools)  # An indexer's keys are a second group.
        return DummySegment(start, tokens, tables, wanted_rows=len(tokens), is_reply=is_reply)

    def forget(self) -> None:
        """Fills the pool with NaN, so that a read of what no step has written shows."""
        for pool in self._backend.pages:
            pool.fill_(UNWRITTEN_BYTE)


def _prompt_tokens_for(node: ops.Node, sizes: StepSizes) -> int:
    """A prompt for sparse attention must leave most of its positions unpicked by its end."""
    if not (isinstance(node, ops.LatentAttention) and node.selection):
        return sizes.prompt_tokens
    chunks = 2 * node.selection.top_k // PROMPT_CHUNK_TOKENS + 1
    return max(sizes.prompt_tokens, chunks * PROMPT_CHUNK_TOKENS)


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def doubling(first: int, last: int) -> Iterator[int]:
    """Yields `first`, twice that and so on, and ends with `last`."""
    while first < last:
        yield first
        first *= 2
    yield last

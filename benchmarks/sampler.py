"""Measures the work of the GPU's sampler, on a real model's logits. It needs no GPU.

After its one pass over all logits, the sampler takes each row in one program. That program's time
grows with the tiles of scores that it reads, which are counted here under Triton's interpreter.
The host's CPU time for a step is measured with the launches left out.
"""

import argparse
import statistics
import time
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import command
from kvrelay.engine.request import Sampling
from kvrelay.kernels.choice import use_interpreter

_SETTINGS: dict[str, dict[str, Any]] = {
    "temperature 1": {"temperature": 1.0},
    "top-p 0.9 at 0.6": {"temperature": 0.6, "top_p": 0.9},
    "top-p 0.95 at 1": {"temperature": 1.0, "top_p": 0.95},
    "top-k 20, top-p 0.8 at 0.7": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "the same, with a penalty": {
        "temperature": 0.7,
        "top_k": 20,
        "top_p": 0.8,
        "presence_penalty": 1.5,
    },
}
_TEXT = (
    "The ferry left an hour late, and by the time it reached the island the shops had shut. "
    "We walked up the hill to the only house with a light on, and asked for a room."
)
_HOST_STEPS = 2000


def model_logits(name: str, rows: int) -> torch.Tensor:
    """Returns the logits at the last positions of a text, in bfloat16."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(_TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return model(tokens).logits[0, -rows:].bfloat16()


class Step:
    """A sampler with a sequence for each row of some logits."""

    def __init__(self, logits: torch.Tensor, options: dict[str, Any]) -> None:
        # These import Triton, which must first be told to interpret.
        from kvrelay.engine.sampling.device import DeviceSampler, LogitRows
        from kvrelay.kernels.cuda.device import Device

        rows, vocab_size = logits.shape
        slots = np.arange(rows, dtype=np.int32)
        self.device = Device("bfloat16")
        self._logits = logits
        self._positions = torch.zeros(rows, dtype=torch.int32)
        self._rows = LogitRows(slots, np.zeros_like(slots), np.full_like(slots, -1))
        last_sampled, num_rejected = torch.zeros(2, rows, dtype=torch.int32)
        self._sampler = DeviceSampler(self.device, vocab_size, last_sampled, num_rejected)
        for slot in range(rows):
            self._sampler.admit(slot, Sampling(max_tokens=1, seed=slot, **options), 1, (0,))

    def launch(self) -> None:
        self._sampler.launch(self._logits, self._positions, self._rows, masks={})


def tiles_read(row: torch.Tensor, options: dict[str, Any]) -> int:
    from kvrelay.kernels.cuda.sampling import cutoff, pick

    load_tile = mock.Mock(wraps=cutoff.load_tile)
    with (
        mock.patch.object(cutoff, "load_tile", load_tile),
        mock.patch.object(pick, "load_tile", load_tile),
    ):
        Step(row[None], options).launch()
    return load_tile.call_count


def host_microseconds(rows: int) -> float:
    # The vocabulary is small, because allocating on the CPU would cost more than on a GPU.
    step = Step(torch.zeros(rows, 64, dtype=torch.bfloat16), _SETTINGS["the same, with a penalty"])
    with mock.patch.object(step.device, "launch", lambda *_, **__: None):
        began_s = time.thread_time()
        for _ in range(_HOST_STEPS):
            step.launch()
        return (time.thread_time() - began_s) / _HOST_STEPS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=command.DEFAULT_MODEL, help="(default %(default)s)")
    parser.add_argument("--rows", type=int, default=16, help="(default %(default)s)")
    args = parser.parse_args()
    use_interpreter()
    logits = model_logits(args.model, args.rows)
    vocab_size = logits.shape[1]
    flat = torch.randn(vocab_size, generator=torch.Generator().manual_seed(0)).bfloat16()

    print(f"Tiles read for a row of {vocab_size} logits: median, most, and for a flat row")
    for name, options in _SETTINGS.items():
        tiles = [tiles_read(row, options) for row in logits]
        print(f"{name:28}{statistics.median(tiles):6g}{max(tiles):6}{tiles_read(flat, options):6}")
    for rows in (1, 128):
        print(f"The host's CPU time for a step of {rows} rows: {host_microseconds(rows):.0f} µs")


if __name__ == "__main__":
    command.run(main)

"""The GPU's runner on a device that is slower than the host, as a real one is."""

import time
from dataclasses import replace

import pytest

from kvrelay.engine.request import Constraint, Request, Sampling
from kvrelay.engine.runner.device import device_runner
from kvrelay.engine.stepping import generate, new_scheduler
from kvrelay.graph import ops
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.probe import Probe, random_input

pytestmark = pytest.mark.triton


class SlowDevice(Device):
    """Runs no kernel, so that every token is 0. Each of its events takes a while to pass."""

    def launch(self, kernel, grid, **arguments):
        pass

    def empty(self, *shape, dtype=None):
        return self.zeros(*shape, dtype=dtype or self.dtype)

    def record_event(self):
        return lambda: time.sleep(0.05)


class NotingMasks:
    def __init__(self):
        self.histories = []

    def allowed_bits(self, metadata):
        self.histories.append(tuple(metadata.history))


def test_a_mask_is_computed_from_every_earlier_token():
    attention = ops.Attention(random_input("qkv", 3 * 16), 1, 1, 16, rope=None)
    program = Probe(ops.SampledRows(attention)).program("float16")
    program = replace(program, settings=replace(program.settings, pages=(4,)))
    masks = NotingMasks()
    runner = device_runner(TritonBackend(program, SlowDevice("float16"), 1), masks)
    request = Request("r", (5,), Sampling(4, constraint=Constraint(grammar="any")))

    generate(runner, new_scheduler(runner, program, max_sequences=1), [request])

    assert masks.histories == [(5,), (5, 0), (5, 0, 0), (5, 0, 0, 0)]

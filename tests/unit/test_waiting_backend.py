"""What benchmarks.pace simulates must be right, or its figures mean nothing."""

import numpy as np
import pytest

from benchmarks.waiting import simulation
from benchmarks.waiting.simulation import STEP_S, SimulatedStream, allowed_token


class Clock:
    def __init__(self):
        self.now_s = 100.0

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds


def test_the_stream_runs_steps_in_turn_and_is_idle_between_them(tmp_path, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(simulation, "time", clock)
    stream = SimulatedStream(tmp_path)
    observer = SimulatedStream(tmp_path)

    stream.queue_step()
    wait_for_first = stream.record_event()
    stream.queue_step()
    stream.count_tokens(7)
    assert observer.read() == pytest.approx((100, 0, 7), abs=1e-9)

    wait_for_first()
    assert observer.read() == pytest.approx((100 + STEP_S, STEP_S, 7))

    clock.sleep(1)
    stream.queue_step()
    clock.sleep(STEP_S / 2)
    assert observer.read().busy_s == pytest.approx(2.5 * STEP_S)


@pytest.mark.parametrize("density", [0, 0.01, 0.5, 1])
def test_a_scripted_token_obeys_its_mask(density):
    is_allowed = np.random.default_rng(0).random(512) < density
    mask = np.packbits(is_allowed, bitorder="little")
    for wanted in range(len(is_allowed)):
        token = allowed_token(wanted, mask)
        if not is_allowed.any():
            assert token == -1
        else:
            assert is_allowed[token]
            assert (token == wanted) == is_allowed[wanted]

"""Overlapped steps on the interpreted Triton back end, in a windowed pool smaller than a prompt."""

from dataclasses import replace

import pytest

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.stepping import generate, new_scheduler
from kvrelay.kernels.choice import INTERPRETER
from kvrelay.models.registry import describe_model
from kvrelay.services.worker.devices import open_runner
from support.forward import program_for
from support.interpreter import interpreted

pytestmark = [pytest.mark.triton, pytest.mark.slow]

REQUEST = Request("r", tuple(range(40, 190)), Sampling(3, logprobs=0))


def replies_by_pool_size(folder):
    program = program_for(describe_model(folder), "float32", threads=1)
    program = replace(program, settings=replace(program.settings, max_tokens=160))
    runner = open_runner(INTERPRETER, program, EngineOptions(max_num_seqs=1))
    assert runner.max_steps_in_flight == 2
    large = new_scheduler(runner, program, max_sequences=1)
    small = new_scheduler(runner, program, max_sequences=1, max_step_tokens=24, pages=(5,))
    return [generate(runner, scheduler, [REQUEST])[0] for scheduler in (small, large)]


def test_pages_that_are_reused_within_a_prompt_change_no_bit(tmp_path):
    from support.tiny import save_model  # not at the top: the other process needs no transformers

    folder = save_model(tmp_path, "mistral-window", num_hidden_layers=1, sliding_window=20)
    in_small_pool, in_large_pool = interpreted(replies_by_pool_size, folder)
    assert in_small_pool == in_large_pool

"""An audit compares whole pages, so every byte of a full page must follow from its tokens."""

from dataclasses import replace

import pytest

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.connector import KvConnector
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.stepping import generate, new_scheduler
from kvrelay.kernels.choice import INTERPRETER
from kvrelay.models.registry import describe_model
from kvrelay.services.worker.checksums import RankChecksums
from kvrelay.services.worker.devices import open_runner
from support.forward import NATIVE_HERE, program_for
from support.interpreter import interpreted

_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 24,
}
# Between them these have every kind of cache group, and rows that are padded.
MODELS = {
    "gemma3": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "deepseek-v3.2": {"num_hidden_layers": 1},
    "qwen3.5": _HYBRID,
}


class _Recorder(KvConnector):
    def __init__(self, cache, checksums):
        self._cache = cache
        self._checksums = checksums

    def sequence_ending(self, sequence):
        pages = self._cache.full_pages(sequence)
        checksums = self._checksums.of(pages).result()
        self.by_place = {ref[:2]: checksum for ref, checksum in zip(pages, checksums, strict=True)}


def checksums_by_way(kernels, folder, prompt_tokens, step_sizes):
    """Each way has its own size of step, and finds other bytes in its pages."""
    program = program_for(describe_model(folder), "float32", threads=1)
    program = replace(program, settings=replace(program.settings, max_tokens=80))
    runner = open_runner(kernels, program, EngineOptions(max_num_seqs=1))
    if kernels == INTERPRETER:
        pools = [pages.numpy() for pages in runner.backend.pages]
    else:
        pools = [pool.memory for pool in runner.pools]
    ways = []
    for earlier_byte, step_tokens in enumerate(step_sizes):
        for pool in pools:
            pool[1:] = earlier_byte
        scheduler = new_scheduler(runner, program, max_sequences=1, max_step_tokens=step_tokens)
        recorder = _Recorder(scheduler.cache, RankChecksums(runner, scheduler.cache.groups, rank=0))
        scheduler.connectors.append(recorder)
        generate(runner, scheduler, [Request("r", tuple(range(prompt_tokens)), Sampling(4))])
        ways.append(recorder.by_place)
    assert {group for group, _ in ways[0]} == set(range(len(runner.pools)))
    assert len(set(ways[0].values())) == len(ways[0])
    return ways


def tiny_model(folder, name):
    from support.tiny import save_model  # not at the top: the other process needs no transformers

    return save_model(folder, name, **MODELS[name])


@pytest.mark.parametrize("name", MODELS)
def test_a_cpus_pages_are_the_same_whatever_the_steps_and_their_earlier_bytes(tmp_path, name):
    folder = tiny_model(tmp_path, name)
    for kernels in NATIVE_HERE:
        first, *others = checksums_by_way(kernels, folder, 62, (80, 7, 1))
        assert others == [first, first]


@pytest.mark.triton
@pytest.mark.slow
def test_a_gpus_pages_are_the_same_whatever_the_steps_and_their_earlier_bytes(tmp_path):
    folder = tiny_model(tmp_path, "qwen3.5")
    first, second = interpreted(checksums_by_way, INTERPRETER, folder, 66, (80, 64))
    assert second == first

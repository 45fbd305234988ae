"""Whole tiny models on the CPU back ends: against transformers, and against themselves."""

import functools
import os
import platform
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from kvrelay.kernels.choice import NATIVE, REFERENCE, library_path
from kvrelay.kernels.cpu.core_sharing import core_sharing_environments
from kvrelay.models.registry import describe_model
from support.forward import NATIVE_HERE, logits_at, open_model
from support.front import eventually
from support.multimodal import MULTIMODAL
from support.tiny import SPARSE_SEEDS, VARIANTS, load_oracle, random_ids

SEQUENCES = [random_ids(600, 0), random_ids(45, 1), random_ids(3, 2)]
# Where each sequence's chunks end. Some lie around the edges of pages and of key blocks.
CUTS = ((1, 16, 33, 255, 256, 257, 511, 599, 600), (43, 44, 45), (1, 2, 3))
MANY_CUTS = (tuple(range(4, 601, 4)), *CUTS[1:])


def test_every_library_was_built():
    expected = NATIVE if platform.machine() == "x86_64" else ["cpu-portable"]
    assert all(map(library_path, expected))


class WidenedMatmuls(torch.overrides.TorchFunctionMode):
    """Computes bfloat16 products in float32 and rounds them once, as torch does.

    On a processor without bfloat16 instructions, torch's own way is many times slower.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_matmul = function in (torch.matmul, torch.nn.functional.linear)
        if is_matmul and args[0].dtype == torch.bfloat16:
            widened = [None if tensor is None else tensor.float() for tensor in args]
            return function(*widened, **kwargs).bfloat16()
        return function(*args, **kwargs)


@functools.cache
def logits_of_transformers(folder, dtype, cuts=CUTS):
    oracle = load_oracle(folder, dtype)
    with WidenedMatmuls():
        logits = [oracle(torch.tensor([tokens])).logits[0].float().numpy() for tokens in SEQUENCES]
    return np.stack([logits[index][cut - 1] for index, cut in sampled(cuts)])


def logits_of_kvrelay(folder, kernels, dtype, cuts=CUTS):
    logits = logits_at(open_model(folder, kernels, dtype), SEQUENCES, cuts)
    return np.stack([logits[key] for key in sampled(cuts)])


def sampled(cuts):
    return [(index, cut) for index, ends in enumerate(cuts) for cut in ends]


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_logits_agree_with_transformers(tiny, variant):
    expected = logits_of_transformers(tiny(variant), torch.float32)
    for kernels in [*NATIVE_HERE, REFERENCE]:
        got = logits_of_kvrelay(tiny(variant), kernels, "float32")
        np.testing.assert_allclose(got, expected, atol=5e-4, err_msg=kernels)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint_agrees_with_transformers(tiny_multimodal, name):
    folder = tiny_multimodal(name)
    assert not describe_model(folder).remarks
    got = logits_of_kvrelay(folder, NATIVE_HERE[0], "float32")
    np.testing.assert_allclose(got, logits_of_transformers(folder, torch.float32), atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_bfloat16_logits_are_as_accurate_as_those_of_transformers(tiny, variant):
    # Rounding changes an indexer's picks in many rows, so a few rows would be a matter of luck.
    cuts = MANY_CUTS if variant in SPARSE_SEEDS else CUTS
    exact = logits_of_transformers(tiny(variant), torch.float32, cuts)

    def median_error(logits):
        # The worst row would say little, since rounding now and then swaps an expert.
        return np.median(np.linalg.norm(logits - exact, axis=1))

    their_error = median_error(logits_of_transformers(tiny(variant), torch.bfloat16, cuts))
    for kernels in [*NATIVE_HERE, REFERENCE]:
        our_error = median_error(logits_of_kvrelay(tiny(variant), kernels, "bfloat16", cuts))
        assert our_error < 1.25 * their_error, kernels


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [*((name, "bfloat16") for name in NATIVE_HERE), (NATIVE_HERE[0], "float32")],
)
@pytest.mark.parametrize(
    "variant",
    [
        "llama-biased-tied",
        "qwen2-some-windows",
        "qwen3-yarn-wide",
        "deepseek-v3",
        "qwen3-next",
        "llama4-maverick",
        "gpt-oss",
        "gemma4-small",
        "glm5",
    ],
)
def test_logits_do_not_depend_on_batch_chunking_threads_or_pages(tiny, variant, dtype, kernels):
    token_by_token = {}
    backend = open_model(tiny(variant), kernels, dtype, threads=1)
    for index, tokens in enumerate(SEQUENCES):
        every_token = range(1, len(tokens) + 1)
        for (_, cut), logits in logits_at(backend, [tokens], [every_token]).items():
            token_by_token[index, cut] = logits

    for seed in range(6):
        rng = random.Random(seed)
        cuts = [
            sorted({len(tokens), *rng.choices(range(1, len(tokens)), k=seed * 3)})
            for tokens in SEQUENCES
        ]
        backend = open_model(tiny(variant), kernels, dtype, threads=1 + seed % 3)
        for key, logits in logits_at(backend, SEQUENCES, cuts, seed).items():
            assert np.isfinite(logits).all()
            assert logits.tobytes() == token_by_token[key].tobytes(), key


def threads_of_this_process():
    return set(Path("/proc/self/task").iterdir())


def sleep_count(thread):
    """Returns how often the thread has gone to sleep, as text, or None while it is awake."""
    status = (thread / "status").read_text()
    if "State:\tS" not in status:
        return None
    return re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", status)[1]


def test_a_neighbours_core_is_borrowed_only_while_it_is_idle(tiny, tmp_path, monkeypatch):
    folder = tiny("llama")
    shared_file = tmp_path / "cores"
    cpu = max(os.sched_getaffinity(0))
    own_environment, _ = core_sharing_environments(shared_file, [[cpu], [cpu]])
    monkeypatch.setenv(*own_environment.popitem())
    earlier_threads = threads_of_this_process()
    backend = open_model(folder, NATIVE_HERE[0], "bfloat16", threads=1)
    (borrower,) = threads_of_this_process() - earlier_threads
    own_slot, neighbour_slot = np.memmap(shared_file, np.int64).reshape(2, -1)

    def run():
        return logits_at(backend, SEQUENCES[:1], [[300, 600]])[0, 600].tobytes()

    far_future_ns = 2**62
    neighbour_slot[0] = far_future_ns
    sleeps_before = eventually(lambda: sleep_count(borrower))
    logits_alone = run()
    assert sleep_count(borrower) == sleeps_before
    assert 0 < own_slot[0] < far_future_ns

    neighbour_slot[0] = 0
    assert run() == logits_alone
    eventually(lambda: sleep_count(borrower) not in (None, sleeps_before))
    assert os.sched_getaffinity(int(borrower.name)) == {cpu}

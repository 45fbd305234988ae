import os
import platform
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from kvrelay.kernels.choice import NATIVE, REFERENCE, library_path
from kvrelay.kernels.cpu.lending import form_ring
from support.forward import NATIVE_HERE, logits_at, open_model
from support.front import eventually
from support.tiny import VARIANTS, load_oracle, random_ids

SEQUENCES = [random_ids(600, 0), random_ids(45, 1), random_ids(3, 2)]
CUTS = [[1, 16, 33, 255, 256, 257, 511, 599, 600], [43, 44, 45], [1, 2, 3]]
PLACES = [(i, cut) for i, cuts in enumerate(CUTS) for cut in cuts]


def test_every_library_was_built():
    expected = NATIVE if platform.machine() == "x86_64" else ["cpu-portable"]
    assert all(map(library_path, expected))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_agree_with_transformers(tiny, variant):
    def theirs(dtype):
        oracle = load_oracle(tiny(variant), dtype)
        rows = [oracle(torch.tensor([tokens])).logits[0].float().numpy() for tokens in SEQUENCES]
        return np.stack([rows[i][cut - 1] for i, cut in PLACES])

    def ours(kernels, dtype):
        results = logits_at(open_model(tiny(variant), kernels, dtype), SEQUENCES, CUTS)
        return np.stack([results[place] for place in PLACES])

    def error(logits):
        """Of the median row, since rounding now and then swaps an expert."""
        return np.median(np.linalg.norm(logits - exact, axis=1))

    exact = theirs(torch.float32)
    their_rounding = error(theirs(torch.bfloat16))
    for kernels in [*NATIVE_HERE, REFERENCE]:
        np.testing.assert_allclose(ours(kernels, "float32"), exact, atol=5e-4, err_msg=kernels)
        assert error(ours(kernels, "bfloat16")) < 1.25 * their_rounding, kernels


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
    ],
)
def test_logits_do_not_depend_on_batch_chunking_threads_or_pages(tiny, variant, dtype, kernels):
    alone = {}
    for i, tokens in enumerate(SEQUENCES):
        backend = open_model(tiny(variant), kernels, dtype, threads=1)
        stepwise = logits_at(backend, [tokens], [range(1, len(tokens) + 1)])
        alone |= {(i, cut): logits for (_, cut), logits in stepwise.items()}
    for seed in range(6):
        rng = random.Random(seed)
        cuts = [
            sorted({len(tokens), *rng.choices(range(1, len(tokens)), k=seed * 3)})
            for tokens in SEQUENCES
        ]
        backend = open_model(tiny(variant), kernels, dtype, threads=1 + seed % 3)
        for place, logits in logits_at(backend, SEQUENCES, cuts, seed).items():
            assert np.isfinite(logits).all()
            assert logits.tobytes() == alone[place].tobytes(), place


def test_a_neighbours_core_is_borrowed_only_while_it_is_idle(tiny, tmp_path, monkeypatch):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def run():
        return logits_at(backend, SEQUENCES[:1], [[300, 600]])[0, 600].tobytes()

    def times_asleep():
        status = (borrower / "status").read_text()
        return "State:\tS" in status and re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", status)[1]

    folder, board, cpu = tiny("llama"), tmp_path / "cores", max(os.sched_getaffinity(0))
    own, _ = form_ring(board, [[cpu], [cpu]])
    monkeypatch.setenv(*own.popitem())
    others, backend = threads(), open_model(folder, NATIVE_HERE[0], "bfloat16", threads=1)
    (borrower,) = threads() - others
    busy_until_ns = np.memmap(board, np.int64).reshape(2, -1)[:, 0]

    busy_until_ns[1] = 2**62
    before, alone = eventually(times_asleep), run()
    assert times_asleep() == before
    assert 0 < busy_until_ns[0] < 2**62
    busy_until_ns[1] = 0
    assert run() == alone
    eventually(lambda: times_asleep() not in (False, before))
    assert os.sched_getaffinity(int(borrower.name)) == {cpu}

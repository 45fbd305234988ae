"""A worker of two ranks on the Triton back end, interpreted, with two steps in flight."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from support.interpreter import quick_interpreter_environment, use_quick_interpreter
from support.processes import Cluster, Served
from support.tiny import save_model

pytestmark = pytest.mark.triton

FLAGS = ["--dtype=float32", "--kv-cache-tokens=256", "--max-num-seqs=4"]
NGRAM = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}']
SAMPLED = {"prompt": [5, 6, 5, 5, 6], "max_tokens": 8, "temperature": 1, "seed": 2}
REQUESTS = [
    SAMPLED | {"frequency_penalty": 0.2, "logit_bias": {5: 30.0, 6: 30.0}},
    SAMPLED | {"ignore_eos": False, "structured_output": {"regex": "(ab|cd[0-9]){9}"}},
]


def test_rank_0s_tokens_reach_the_other_rank_under_penalties_grammars_and_drafts(tiny, tmp_path):
    folder = tiny("llama-biased-tied")
    with Cluster(folder, *FLAGS, prefill_workers=0) as on_cpu:
        expected = on_cpu.generate_together(REQUESTS)
    flags = [*FLAGS, *NGRAM, "--kernels=triton-interpreter", "-tp=2", "--prefill-workers=0"]
    with Served(folder, *flags, env=quick_interpreter_environment(tmp_path)) as cluster:
        for got, wanted in zip(cluster.generate_together(REQUESTS), expected, strict=True):
            assert got.ids == wanted.ids
            np.testing.assert_allclose(got.sampled_logprobs, wanted.sampled_logprobs, atol=3e-4)
        assert cluster.worker("decode")["drafted_tokens"] > 0


def test_norms_across_ranks_and_expert_parallelism_agree_with_the_cpu(tmp_path):
    folder = save_model(tmp_path / "model", "minimax-m2", num_hidden_layers=1)
    request = SAMPLED | {"max_tokens": 3}
    with Cluster(folder, *FLAGS, prefill_workers=0) as on_cpu:
        expected = on_cpu.generate(**request)
    flags = [*FLAGS, "--kernels=triton-interpreter", "-tp=2", "-ep", "--prefill-workers=0"]
    with Served(folder, *flags, env=quick_interpreter_environment(tmp_path)) as cluster:
        got = cluster.generate(**request)
    assert got.ids == expected.ids
    np.testing.assert_allclose(got.sampled_logprobs, expected.sampled_logprobs, atol=3e-4)


RANKS = 3
SHAPE = (37, 29)  # The ranks cannot share its elements evenly.


def rows_of(rank):
    """Their sizes differ so much that another order of the sum gives other bits."""
    return np.random.default_rng(rank).standard_normal(SHAPE, np.float32) * np.float32(50**rank)


def sums_on_rank(rank, store_path):
    """Returns the sum by one exchange, and by two."""
    use_quick_interpreter()
    import torch

    from kvrelay.kernels.cuda import all_reduce
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.services.worker.ranks.collectives import Collectives

    torch.distributed.init_process_group("gloo", f"file://{store_path}", None, RANKS, rank)
    rows = torch.from_numpy(rows_of(rank))
    by_one = all_reduce.all_reduce(Device("float32"), Collectives(RANKS), rows)
    all_reduce._ONE_EXCHANGE_BYTES = 0
    by_two = all_reduce.all_reduce(Device("float32"), Collectives(RANKS), rows)
    return by_one.numpy(), by_two.numpy()


def test_every_rank_gets_the_sum_in_rank_order_whatever_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    expected = rows_of(0) + rows_of(1) + rows_of(2)
    assert not np.array_equal(expected, rows_of(2) + rows_of(1) + rows_of(0))
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        for sums in pool.map(sums_on_rank, range(RANKS), [tmp_path / "store"] * RANKS):
            np.testing.assert_array_equal(sums, [expected, expected])

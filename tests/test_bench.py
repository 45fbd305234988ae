import asyncio
import json

import pytest

from kvrelay.bench.workloads import Timing, batch, mixed
from support.processes import Served, free_port, run_kvrelay
from support.tiny import save_model


def test_all_four_workloads_run_against_a_server(tmp_path):
    folder = save_model(tmp_path, "llama", vocab_size=30_000, max_position_embeddings=4096)
    with Served(folder, "--kv-cache-tokens", 8192) as cluster:
        result = run_kvrelay("bench", "--url", f"{cluster.url}/v1/", "--json")
        wrong_model = run_kvrelay("bench", "--url", cluster.url, "--model", "other")
    runs = json.loads(result.stdout)["workloads"]
    assert list(runs) == ["single", "batch", "prefill", "mixed"]
    assert all(value > 0 for (run,) in runs.values() for value in run.values())
    token_bytes = 3 * 2 * 16 * 2 * 2  # layers, KV heads, padded head size, K and V, bfloat16
    assert runs["batch"][0]["kv_received_mb"] == pytest.approx(32 * 256 * token_bytes / 1e6)
    assert (wrong_model.returncode, "answered 404" in wrong_model.stderr) == (1, True)


def test_figures_follow_from_the_arrival_times():
    async def send(tokens_in, tokens_out):
        arrivals = [2 + i / 100 for i in range(tokens_out - 1)]
        return Timing(0.5, (*arrivals, arrivals[-1] + 0.25), tokens_out)

    assert asyncio.run(batch(send)) == {"tokens_per_s": pytest.approx(32 * 128 / 3.01)}
    expected = {"gap_p99_ms": 10, "gap_worst_ms": 250, "long_first_token_s": 1.5}
    assert asyncio.run(mixed(send)) == pytest.approx(expected)


def test_a_server_that_is_down_is_named():
    url = f"http://127.0.0.1:{free_port()}"
    result = run_kvrelay("bench", "--url", url)
    assert (result.returncode, result.stderr.startswith(f"kvrelay: No answer from {url}")) == (
        1,
        True,
    )

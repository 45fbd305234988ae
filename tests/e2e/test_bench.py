"""`kvrelay bench`, against a real server."""

import json

import pytest

from support.launcher import run_forked
from support.processes import Cluster, free_port
from support.tiny import save_model


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    save_model(folder, "llama", vocab_size=30_000, max_position_embeddings=4096)
    with Cluster(folder, "--kv-cache-tokens", 8192) as cluster:
        yield cluster


def test_a_trace_is_replayed_with_its_shared_prefixes(cluster, tmp_path):
    requests = [(0, 1536, [1, 2, 3]), (10_000, 1400, [1, 2, 4]), (10_000, 40_000, [])]
    lines = [
        json.dumps({"timestamp": at_ms, "input_length": size, "output_length": 40, "hash_ids": ids})
        for at_ms, size, ids in requests
    ]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(lines))
    scales = ["--length-scale", 0.125, "--time-scale", 0.1]
    result = run_forked("bench", "--url", cluster.url, "--trace", trace, *scales, "--json")
    (figures,) = json.loads(result.stdout)["workloads"]["trace"]
    assert (figures["requests"], figures["failed"], result.returncode) == (3, 1, 1)
    assert figures["prefix_hit_percent"] == pytest.approx(100 * 128 / (192 + 175))
    assert "it has 5000 tokens" in result.stderr


def test_all_four_workloads_run_against_a_server(cluster):
    result = run_forked("bench", "--url", f"{cluster.url}/v1/", "--json")
    wrong_model = run_forked("bench", "--url", cluster.url, "--model", "other")
    runs = json.loads(result.stdout)["workloads"]
    assert list(runs) == ["single", "batch", "prefill", "mixed"]
    assert all(value > 0 for (run,) in runs.values() for value in run.values())
    token_bytes = 3 * 2 * 16 * 2 * 2  # layers, KV heads, padded head size, K and V, bfloat16
    assert runs["batch"][0]["kv_received_mb"] == pytest.approx(32 * 256 * token_bytes / 1e6)
    assert wrong_model.returncode == 1
    assert "answered 404" in wrong_model.stderr


def test_a_server_that_is_down_is_named():
    url = f"http://127.0.0.1:{free_port()}"
    result = run_forked("bench", "--url", url)
    assert result.returncode == 1
    assert result.stderr.startswith(f"kvrelay: No answer from {url}")

import asyncio
import json

import pytest

from kvrelay.bench.traces import read_trace
from kvrelay.bench.workloads import Timing, batch, mixed
from kvrelay.errors import StartError
from support.processes import Served, free_port, run_kvrelay
from support.tiny import save_model

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.6805900,374,44
2023-11-16 18:15:50.9305900,396,109
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    save_model(folder, "llama", vocab_size=30_000, max_position_embeddings=4096)
    with Served(folder, "--kv-cache-tokens", 8192) as cluster:
        yield cluster


def test_a_trace_is_replayed_with_its_shared_prefixes(cluster, tmp_path):
    requests = [(0, 1536, [1, 2, 3]), (10_000, 1400, [1, 2, 4]), (10_000, 40_000, [])]
    lines = [
        json.dumps({"timestamp": at, "input_length": size, "output_length": 40, "hash_ids": ids})
        for at, size, ids in requests
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    scales = ["--length-scale", 0.125, "--time-scale", 0.1]
    result = run_kvrelay("bench", "--url", cluster.url, "--trace", trace, *scales, "--json")
    (figures,) = json.loads(result.stdout)["workloads"]["trace"]
    assert (figures["requests"], figures["failed"], result.returncode) == (3, 1, 1)
    assert figures["prefix_hit_percent"] == pytest.approx(100 * 128 / (192 + 175))
    assert "it has 5000 tokens" in result.stderr


@pytest.mark.parametrize(
    "content",
    [
        AZURE.encode(),
        AZURE.replace("396,109", "3.96E+02,109.0").encode(),
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        f"An export\n\n{AZURE.lower()},,\n".replace(",", "; ").encode(),
    ],
)
def test_an_azure_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "trace").write_bytes(content)
    first, second = read_trace(path)
    assert second.at_s - first.at_s == pytest.approx(4.25)
    assert (second.input_tokens, second.output_tokens) == (396, 109)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (AZURE.replace("396", "3.000"), "line 3: ContextTokens is '3.000'"),
        (AZURE.replace("396", "1,396"), "line 3: it has 4 values"),
        (AZURE.replace("2023-11-16", "11/16/23"), "line 2: TIMESTAMP"),
        ('{"timestamp": 0, "input_length": 5}', "line 1: output_length is None"),
        (AZURE.splitlines()[0], "holds no requests"),
        ("a,b\n1,2", "neither an Azure trace"),
    ],
)
def test_a_bad_trace_is_refused_by_line(tmp_path, content, cause):
    (path := tmp_path / "trace").write_text(content)
    with pytest.raises(StartError, match=cause):
        read_trace(path)


def test_all_four_workloads_run_against_a_server(cluster):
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

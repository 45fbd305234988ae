"""How `kvrelay bench` reads a trace, and works out its figures."""

import asyncio

import pytest

from kvrelay.bench.traces import read_trace
from kvrelay.bench.workloads import Timing, batch, mixed
from kvrelay.errors import StartError

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.6805900,374,44
2023-11-16 18:15:50.9305900,396,109
"""


@pytest.mark.parametrize(
    "content",
    [
        AZURE.encode(),
        AZURE.replace("396,109", "3.96E+02,109.0").encode(),
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode(),
        f"An export\n\n{AZURE.lower()},,\n".replace(",", "; ").encode(),
    ],
)
def test_an_azure_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    path = tmp_path / "trace"
    path.write_bytes(content)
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
    path = tmp_path / "trace"
    path.write_text(content)
    with pytest.raises(StartError, match=cause):
        read_trace(path)


def test_figures_follow_from_the_arrival_times():
    async def send(tokens_in, tokens_out):
        arrivals = [2 + i / 100 for i in range(tokens_out - 1)]
        return Timing(0.5, (*arrivals, arrivals[-1] + 0.25), tokens_out)

    assert asyncio.run(batch(send)) == {"tokens_per_s": pytest.approx(32 * 128 / 3.01)}
    expected = {"gap_p99_ms": 10, "gap_worst_ms": 250, "long_first_token_s": 1.5}
    assert asyncio.run(mixed(send)) == pytest.approx(expected)

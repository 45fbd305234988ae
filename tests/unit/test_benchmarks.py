import asyncio
import json
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest

from benchmarks import arithmetic, goodput, handoff, report, tier_trace
from benchmarks.ceilings import Ceilings
from benchmarks.results import Results, ServerResults, load
from benchmarks.servers import Server, running
from kvrelay.bench.traces import Arrival
from kvrelay.errors import StartError
from kvrelay.models.registry import describe_model
from support.processes import is_gone

SMOLLM_CONFIG = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}
# This server answers a byte at a time, with no HTTP framing. It also starts a child outside its
# process group.
PEER = r"""
import http.server, subprocess, sys
subprocess.Popen(["sleep", "60"], start_new_session=True)
class Peer(http.server.BaseHTTPRequestHandler):
    def do_GET(self, body='{"data": [{"id": "m"}]}'):
        self.send_response(200)
        self.end_headers()
        for byte in body.encode():
            self.wfile.write(bytes([byte]))
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.do_GET('data: {"choices": [{"text": "é"}]}\r\n\r\ndata: [DONE]\r\n\r\n')
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Peer).serve_forever()
"""


def test_a_peer_is_started_asked_and_stopped_with_its_children():
    async def use():
        async with running(Server("peer", (sys.executable, "-c", PEER, "{port}"))) as started:
            assert (await started.target.send(4, 1)).text == "é"
            assert started.pss_bytes() > started.process.memory_full_info().uss
            return [psutil.Process(process.pid) for process in started.processes()]

    assert [is_gone(process) for process in asyncio.run(use())] == [True, True]


def test_a_peer_that_cannot_start_is_named_with_its_output():
    async def use():
        async with running(Server("peer", ("sh", "-c", "echo no weights; exit 3"))):
            pass

    with pytest.raises(StartError, match=r"(?s)peer: It ended with status 3.*no weights"):
        asyncio.run(use())


def test_the_work_of_a_step_is_the_sum_of_its_matmuls_and_attention(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMOLLM_CONFIG))
    layers = 30
    hidden_size = 576
    kv_size = 2 * 192  # the keys and the values of one token in one layer
    attention_weights = hidden_size * (hidden_size + kv_size + hidden_size)
    mlp_weights = 3 * hidden_size * 1536
    weights = layers * (attention_weights + mlp_weights) + hidden_size * 49152
    streams = 16
    context = 100

    work = arithmetic.step(describe_model(tmp_path), streams, start=context - 1, tokens=1)

    assert work.flops == streams * 2 * (weights + layers * context * 2 * hidden_size)
    assert work.size_bytes == 2 * (weights + streams * layers * context * kv_size)


def test_saved_runs_merge_into_a_table_and_a_chart(tmp_path):
    def save(name, model="m", **servers):
        results = Results(
            machine="x",
            model=model,
            ceilings=Ceilings(1e9, 1e9, "FMA"),
            limits={"single.tokens_per_s": 200},
        )
        for server, (rates, times) in servers.items():
            figures = {"single.tokens_per_s": rates, "prefill.first_token_s": times}
            flags = [] if server == "us" else None
            results.servers[server] = ServerResults(flags=flags, figures=figures)
        results.save(tmp_path / name)
        return tmp_path / name

    first = save("a", us=([1], [9]), quick=([80], [4]), **{"<b>": ([50], [2])})
    merged = load([first, save("b", us=([100, 150, 120], [1]))])
    ours = [line.split()[1:] for line in report.table(merged).splitlines() if "  us " in line]
    assert ours == [["120", "100", "150", "60%", "1.50x"], ["1.00", "1.00", "1.00", "0.50x"]]

    report.write(merged, tmp_path / "out")
    bars = ElementTree.parse(tmp_path / "out.svg").findall(".//{*}g/{*}rect")
    widths = [float(bar.get("width")) for bar in bars]
    assert [width / widths[1] for width in widths[:3]] == pytest.approx([1.5, 1, 0.625], abs=0.01)

    with pytest.raises(StartError, match="is of other on x"):
        load([first, save("c", model="other")])


@pytest.mark.parametrize("capacity", [0.1, 0.3, 5, 8, 40])
def test_the_search_brackets_the_highest_rate(capacity):
    async def passes(rate):
        return rate <= capacity

    passed, failed = asyncio.run(goodput.search(passes, start=8, floor=0.25))
    assert passed <= capacity < failed <= max(0.25, 1.12 * passed)


@pytest.mark.parametrize(("gap_s", "late_and_sent"), [(0.09, (0, 20)), (0.11, (3, 3))])
def test_a_replay_skips_idle_time_and_ends_once_it_has_failed(gap_s, late_and_sent):
    async def complete(prompt, reply, arrivals_s):
        assert (len(prompt), reply) == (10, 2)
        now_s = time.perf_counter()
        arrivals_s += [now_s, now_s + gap_s]

    arrivals = [Arrival(at_s, 40, 8) for at_s in range(20)]
    assert asyncio.run(goodput.replay(complete, arrivals, rate=0.001)) == late_and_sent


def test_an_unbounded_cache_reuses_whole_pages_after_an_equal_prefix():
    a, b, c = ([token] * 16 for token in range(3))
    prompts = [
        [*a, *b, 7],
        [*a, *b, *c, 7],  # It reuses two pages.
        [*c, *b, 7],  # Its pages are known, but after other prefixes.
        [*a, *b],  # Its last page is computed for the logits.
    ]
    unbounded = tier_trace.unbounded_cache(prompts)
    assert unbounded.prompt_tokens == 147
    assert unbounded.reusable_tokens == 3 * 16
    assert unbounded.working_set_tokens == 5 * 16


@pytest.mark.slow
def test_all_writers_fill_a_pool_in_another_process():
    rates = handoff.throughputs(size_bytes=4096)  # This raises unless every page has arrived.
    assert {name: len(values) for name, values in rates.items()} == {
        "bare write": 24,
        "handoff": 24,
        "handoff, one by one": 24,
        "handoff, staged": 24,
    }

"""Timelines, metrics, traces, logs and `kvrelay status`, on a cluster with two routers."""

import json
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from pathlib import Path
from threading import Thread

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from kvrelay.client import Client
from support.faults import signalled
from support.forks import forked
from support.front import eventually
from support.launcher import run_forked
from support.metrics import Scrape
from support.processes import KVRELAY, Process, Services, free_port
from support.tiny import random_ids, save_model

JSON_LOGS = "--log-format=json"
STAGES = ["queue", "prefill", "transfer", "decode"]
TRACE = "0af7651916cd43dd8448eb211c80319c"
PARENT = "b7ad6b7169203331"


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context=None):
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Returns the request's span, which is sent last, and the others in order."""

        def spans():
            return [span for span in self.spans if span.trace_id.hex() == trace_id]

        eventually(lambda: any(span.name == "request" for span in spans()))
        *stages, request = spans()
        return request, stages


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=15_000)
    collector = Collector()
    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    endpoint = f"--otlp-traces-endpoint=http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with Services({"OTEL_BSP_SCHEDULE_DELAY": "50"}, launch=forked) as services:
        services.callback(server.stop, None)
        services.collector = collector
        services.worker_args = [model, "--kv-cache-tokens=15360", "--max-num-batched-tokens=64"]
        disk_cache = f"--kv-disk-cache={tmp_path_factory.mktemp('kv')}"
        services.worker_args += ["--kv-offloading-size=16M", disk_cache, "--kv-disk-cache-size=16M"]
        services.workers = [
            services.start(role, *services.worker_args, JSON_LOGS) for role in ("prefill", "decode")
        ]
        assert all(worker.address for worker in services.workers)
        flags = ["--disaggregate=always", JSON_LOGS, "--enable-log-requests", endpoint]
        services.front = services.start_front(*flags)
        services.other = services.start_front()
        eventually(lambda: len(Scrape.of(services.front).series("router_up")) == 2)
        yield services


def complete(front, seed, headers=None, **changes):
    body = {"prompt": random_ids(200, seed), "max_tokens": 9, "ignore_eos": True}
    body |= {"return_timeline": True} | changes
    return front.http.post("/v1/completions", json=body, headers=headers)


def names(timeline):
    return [stage["name"] for stage in timeline]


def attributes(span):
    return {
        pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes
    }


def logged(process, request_id):
    """Waits for the JSON log line about this request, and returns it."""

    def line():
        lines = map(json.loads, process.output.splitlines())
        return next((line for line in lines if request_id in line.get("request_id", "")), None)

    return eventually(line)


@pytest.mark.parametrize("max_tokens", [1, 9])
def test_a_timeline_has_no_gap_and_names_who_did_what(cluster, max_tokens):
    front = cluster.front
    began_s = time.monotonic()
    before = front.worker("prefill")
    timeline = complete(front, max_tokens, max_tokens=max_tokens).json()["choices"][0]["timeline"]
    waited_s = time.monotonic() - began_s
    prefill = front.worker("prefill")
    assert names(timeline) == STAGES and timeline[0]["start_s"] == 0
    for stage, following in pairwise(timeline):
        assert stage["duration_s"] > 0
        assert stage["start_s"] + stage["duration_s"] == pytest.approx(
            following["start_s"], abs=2e-6
        )
    assert sum(stage["duration_s"] for stage in timeline) < waited_s
    workers = ["", prefill["id"], prefill["id"], front.worker("decode")["id"]]
    assert [stage["worker"] for stage in timeline] == workers
    sent = prefill["transfer"]["bytes_sent"] - before["transfer"]["bytes_sent"]
    assert timeline[2]["bytes"] == sent > 0
    assert "timeline" not in complete(front, 0, return_timeline=False).json()["choices"][0]


def test_a_prompt_that_decode_keeps_has_no_transfer(cluster):
    complete(cluster.other, 10)
    for choice in complete(cluster.other, 10, n=2).json()["choices"]:
        assert names(choice["timeline"]) == ["queue", "prefill", "decode"]
        assert choice["timeline"][1]["worker"] == cluster.other.worker("decode")["id"]


def test_a_wait_for_the_prefill_worker_counts_as_queue(cluster):
    front = cluster.front
    with ThreadPoolExecutor(1) as pool:
        with signalled(front.worker("prefill"), signal.SIGSTOP):
            reply = pool.submit(complete, front, 11)
            time.sleep(0.5)
        queue, *others = reply.result().json()["choices"][0]["timeline"]
    assert queue["duration_s"] > 0.25 and names(others) == STAGES[1:]


def test_every_gateway_reports_what_all_routers_have_counted(cluster):
    front = cluster.front
    other = cluster.other
    before = Scrape.of(front)
    replies = [complete(front, 20).json(), complete(other, 21).json(), complete(other, 21).json()]
    assert complete(front, 22, max_tokens=10**6).status_code == 400
    with signalled(front.worker("decode"), signal.SIGSTOP), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(
            list, other.client.generate([5, 6], request_id="left", max_tokens=900)
        )
        eventually(lambda: other.client.abort("left"))
        waiting.result()
    front.settle()
    after = Scrape.of(front)
    assert sorted(map(str, after.samples)) == sorted(map(str, Scrape.of(other).samples))
    assert len({family.name for family in after.families}) == len(after.families)

    def rise(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    outcomes = ("completed", "invalid", "cancelled", "error")
    assert [rise("requests_total", outcome=outcome) for outcome in outcomes] == [3, 1, 1, 0]
    assert rise("time_to_first_token_seconds_count") == rise("request_duration_seconds_count") == 3
    assert (rise("generated_tokens_total"), rise("token_gap_seconds_count")) == (27, 24)
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert (rise("prompt_tokens_total"), rise("cached_tokens_total")) == (600, cached) != (600, 0)
    assert rise("handoff_bytes_total") == rise("worker_received_bytes_total") > 0
    # Under `auto`, decode may keep a cold prompt while Redis still shows prefill's last load.
    handoffs = sum("transfer" in names(reply["choices"][0]["timeline"]) for reply in replies)
    assert handoffs in (1, 2)
    assert rise("handoff_write_seconds_count") == handoffs and rise("handoff_write_seconds_sum") > 0
    stages = [stage for reply in replies for stage in reply["choices"][0]["timeline"]]
    for name in STAGES[:3]:
        spent_s = sum(stage["duration_s"] for stage in stages if stage["name"] == name)
        assert rise(f"{name}_seconds_sum") == pytest.approx(spent_s, abs=1e-5)
    for worker in front.workers():
        samples = after.series("worker_pages", role=worker["role"])
        pages = {sample.labels["state"]: sample.value for sample in samples}
        assert pages | {"total": 960} == worker["blocks"]


def test_the_metrics_and_status_show_the_tiers_of_the_cluster_route(cluster):
    front = cluster.front
    for _ in range(2):
        complete(front, 25)
    front.settle()

    def tiers_agree():
        """Copies to the tiers go on for a moment after a request has ended."""
        scrape = Scrape.of(front)
        names = {"hits": "hits_total", "bytes": "bytes", "bytes_written": "written_bytes_total"}
        return all(
            scrape.total(f"worker_tier_{name}", worker=worker["id"], tier=tier) == figures[field]
            for worker in front.workers()
            for tier, figures in worker["tiers"].items()
            for field, name in names.items()
        )

    eventually(lambda: front.worker("prefill")["tiers"]["disk"]["bytes"])
    eventually(tiers_agree)
    tiers = front.worker("prefill")["tiers"]
    assert set(tiers) == {"pool", "host", "disk", "peer"}
    assert tiers["pool"]["hits"] > 0 and tiers["disk"]["capacity_bytes"] == 16 << 20
    shown = run_forked("status", "--url", front.url).stdout
    assert re.search(rf"{front.worker('prefill')['id']} +pool .* {tiers['pool']['hits']}\b", shown)
    assert re.search(r"\n +disk +[\d.]+ .B +16.8 MB", shown) and "MISMATCH" not in shown


def test_the_manual_lists_exactly_the_metrics_that_exist(cluster):
    manual = (Path(__file__).parents[2] / "docs/observing.md").read_text()
    table = manual.partition("| `kvrelay_` and then")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|([^|]+)\|", table)))
    suffixes = {"counter": "_total"}
    families = Scrape.of(cluster.front).families
    existing = {family.name + suffixes.get(family.type, "") for family in families}
    assert {f"kvrelay_{name}" for name in listed} == existing


def test_spans_join_the_callers_trace_and_the_log_names_it(cluster):
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "order-66"}
    timeline = complete(cluster.front, 30, headers).json()["choices"][0]["timeline"]
    request, spans = cluster.collector.trace(TRACE)
    assert request.parent_span_id.hex() == PARENT
    assert abs(request.end_time_unix_nano / 1e9 - time.time()) < 60
    assert attributes(request)["gen_ai.usage.output_tokens"] == 9
    for span, stage in zip(spans, timeline, strict=True):
        assert (span.name, span.parent_span_id) == (stage["name"], request.span_id)
        assert attributes(span).get("kvrelay.worker", "") == stage["worker"]
        start_s = (span.start_time_unix_nano - request.start_time_unix_nano) / 1e9
        assert start_s == pytest.approx(stage["start_s"], abs=2e-6)
    line = logged(cluster.front.router, "order-66")
    assert line["request_id"] == attributes(request)["kvrelay.request_id"]
    assert (line["service"], line["outcome"], line["trace_id"]) == ("router", "completed", TRACE)
    assert (line["prompt_tokens"], line["completion_tokens"]) == (200, 9)
    # The other router was not asked to log every request.
    assert "Request" not in cluster.other.router.output


@pytest.mark.parametrize("value", [b"nonsense", b"caf\xe9", b"a\tb", b"0" * 20_000])
def test_a_broken_trace_header_costs_the_request_nothing(cluster, value):
    assert complete(cluster.front, 31, {b"traceparent": value}).status_code == 200


def test_a_router_that_stops_sends_its_last_spans_over_http(cluster):
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    env = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        flags = [f"--otlp-traces-endpoint=http://127.0.0.1:{server.server_port}/v1/traces"]
        flags += ["--grpc-port=0", f"--worker={cluster.workers[1].address}"]
        with Process([*KVRELAY, "router", *flags], env, launch=forked) as router:
            with Client(router.address) as client:
                list(client.generate([5, 6], max_tokens=2))
            router.popen.terminate()
            assert router.popen.wait(30) == 0
    assert [span.name for span in collector.spans] == ["queue", "prefill", "decode", "request"]


def test_opentelemetry_is_imported_only_when_asked_for_and_missed_plainly():
    without = "import sys; sys.modules['opentelemetry.sdk'] = None; import kvrelay.__main__"
    router = ["router", "--grpc-port=0", f"--worker=127.0.0.1:{free_port()}", JSON_LOGS]
    traced = [sys.executable, "-c", without, *router]
    traced += [f"--otlp-traces-endpoint=127.0.0.1:{free_port()}"]
    listing = {"PYTHONPROFILEIMPORTTIME": "1"}
    with Process([*KVRELAY, *router], listing) as plain, Process(traced) as failing:
        assert plain.address and failing.popen.wait(60) == 1
        assert "grpc" in plain.output and not re.search(
            r"(?m) (redis|opentelemetry)$", plain.output
        )
        fatal_log = json.loads(failing.output)
    assert fatal_log["level"] == "critical" and "'.[otel]'" in fatal_log["message"]


def test_status_and_probe_show_the_workers(cluster):
    front = cluster.front
    shown = run_forked("status", "--url", f"{front.url}/v1")
    assert shown.returncode == 0 and "Redis: connected" in shown.stdout
    for worker in front.workers():
        assert re.search(rf"{worker['id']} +ready +0 +0 +960 +0 +\d+ +0 .* yes\n", shown.stdout)
    with Process(
        [*KVRELAY, "status", "--url", front.url, "--watch", "--json"], launch=forked
    ) as watching:
        looks = watching.expect(r"(.+)\n(.+)\n").groups()
    assert json.loads(looks[1]) == front.cluster() and watching.popen.returncode == 0

    nobody = f"127.0.0.1:{free_port()}"
    for command in (["status", "--url", nobody], ["probe", nobody], ["probe", f"http://{nobody}"]):
        failed = run_forked(*command)
        assert failed.returncode == 1 and nobody in failed.stderr
        assert failed.stderr.count("\n") == 1


def test_a_move_shows_in_the_timeline_the_metrics_and_the_log(cluster):
    front = cluster.other
    first = cluster.other.worker("decode")
    asked = {"request_id": "mover", "request": {"return_timeline": True}}
    responses = front.stream([7, 8], max_tokens=14_000, **asked)
    next(responses)
    reading = ThreadPoolExecutor(1).submit(list, responses)
    cluster.workers[1].popen.kill()
    eventually(lambda: not front.ready("decode"))
    lost = run_forked("status", "--url", front.url)
    assert lost.returncode == 1 and re.search(f"{first['id']} +lost", lost.stdout)
    assert run_forked("probe", front.grpc_address).returncode == 1
    scrape = Scrape.of(front)
    assert scrape.total("workers", role="decode", state="lost") == 1
    assert not scrape.series("worker_running", role="decode")

    cluster.start("decode", *cluster.worker_args)
    delivered = scrape.total("generated_tokens_total")
    eventually(lambda: Scrape.of(front).total("generated_tokens_total") > delivered)
    assert front.client.abort("mover")
    timeline = reading.result()[-1].timeline
    decoders = [stage.worker for stage in timeline if stage.name == "decode"]
    assert decoders == [first["id"], front.worker("decode")["id"]]
    assert Scrape.of(cluster.front).total("migrations_total") == 1
    front.router.expect(r"Request 'mover' cancelled .* 1 moves")


def test_a_silent_router_is_reported_as_down_and_hides_no_other(cluster):
    with signalled({"pid": cluster.other.router.popen.pid}, signal.SIGSTOP):
        scrape = Scrape.of(cluster.front)
    assert sorted(sample.value for sample in scrape.series("router_up")) == [0, 1]
    assert len(scrape.series("generated_tokens_total")) == 1
    for process in (*cluster.workers, cluster.front.router):
        assert all(json.loads(line)["time"] for line in process.output.splitlines())

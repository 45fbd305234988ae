"""Beside a greedy request, others are served and the router stays within the chart's memory."""

import itertools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import psutil
import pytest
import yaml

from support.crowds import peak_mib
from support.forks import forked
from support.front import Front, eventually
from support.processes import Services
from support.tools import ROOT

VALUES = yaml.safe_load((ROOT / "deploy/helm/kvrelay/values.yaml").read_text())
ROUTER_MIB = int(VALUES["router"]["resources"]["requests"]["memory"].removesuffix("Mi"))
COMPLETIONS = "/v1/completions"
WORDS = "1." * (1 << 20)
BAD_WORDS = ["🙂" * 1021 + f"{index:03}" for index in range(128)]
GREEDY = {
    "tokenize": ("/tokenize", [{"prompt": WORDS}], 200),
    "too many tokens": ("/tokenize", [{"prompt": WORDS * 2}], 400),
    "unbroken texts": ("/tokenize", [{"prompt": "🙂" * 1_000_000}] * 4, 400),
    "truncation": (COMPLETIONS, [{"prompt": WORDS, "truncate_prompt_tokens": 9}], 200),
    "bad words": (COMPLETIONS, [{"prompt": "a", "n": 100, "bad_words": BAD_WORDS}], 200),
    "regexes": (
        COMPLETIONS,
        [{"prompt": "a", "guided_regex": r"\w*" * 5000 + str(index)} for index in range(2)],
        400,
    ),
}
_new_words = map(str, itertools.count())


@pytest.fixture(scope="module")
def cluster(scripted_folder):
    """Only the router is a fresh interpreter, since a fork's memory would look smaller."""
    with Services(launch=forked) as services:
        flags = [scripted_folder, "--kv-cache-tokens", 8192]
        workers = services.start_workers(["prefill", *flags], ["decode", *flags])
        known = [f"--worker={worker.address}" for worker in workers]
        router = services.start("router", "--grpc-port=0", *known, launch=subprocess.Popen)
        gateway = services.start("gateway", "--port=0", "--router", router.address, redis=False)
        with Front(router.address, f"http://{gateway.address}") as cluster:
            cluster.router = psutil.Process(router.popen.pid)
            yield cluster


def total_peak_mib(router):
    """Returns the sum of the router's peak so far and those of the children that it has now."""
    total = peak_mib(router.pid)
    for child in router.children(recursive=True):
        with suppress(ProcessLookupError):
            total += peak_mib(child.pid)
    return total


def watch_memory_for_a_while(router, calls):
    """Looks often, because the router's children take their peaks with them when they end."""
    for _ in range(10):
        if not wait(calls, timeout=0.05).not_done:
            return
        assert total_peak_mib(router) < ROUTER_MIB


@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_request_costs_others_nothing(cluster, name):
    path, bodies, status = GREEDY[name]
    served_meanwhile = 0
    with ThreadPoolExecutor(len(bodies)) as pool:
        greedy = [pool.submit(cluster.http.post, path, json=body) for body in bodies]
        while not all(call.done() for call in greedy):
            word = next(_new_words)
            short = cluster.http.post(COMPLETIONS, json={"prompt": "a", "guided_choice": [word]})
            assert short.json()["choices"][0]["text"] == word
            assert total_peak_mib(cluster.router) < ROUTER_MIB
            served_meanwhile += 1
            if served_meanwhile > 5:  # To go on without a pause would only take a core.
                watch_memory_for_a_while(cluster.router, greedy)
    assert {call.result().status_code for call in greedy} == {status}
    assert served_meanwhile > 2
    assert total_peak_mib(cluster.router) < ROUTER_MIB


@pytest.mark.parametrize("path", ["/tokenize", COMPLETIONS])
def test_refused_requests_are_not_kept(cluster, path):
    size = 15_000_000
    body = json.dumps({"prompt": "a" * size})
    held_before = cluster.router.memory_info().rss
    for _ in range(12):
        assert cluster.http.post(path, content=body).status_code == 400

    # A client can see its error before the router has freed the copies of that request.
    eventually(lambda: cluster.router.memory_info().rss - held_before < 2 * size, timeout_s=10)
    assert total_peak_mib(cluster.router) < ROUTER_MIB

"""Starting and stopping `kvrelay serve`."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
from contextlib import suppress

import grpc
import httpx
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.forks import forked
from support.front import Reply, eventually
from support.launcher import forked_into, run_forked
from support.ports import listening_ports
from support.processes import (
    ANY_PORTS,
    KVRELAY,
    Cluster,
    Process,
    Served,
    free_port,
    is_gone,
)
from support.tiny import edit_json

SMALL = ["--kv-cache-tokens", 512]


def children(process):
    return psutil.Process(process.popen.pid).children(recursive=True)


def refusal(*args, status=1):
    """Runs a command that must be refused in a few lines, and returns them."""
    result = run_forked(*args)
    assert result.returncode == status
    assert len(result.stderr.splitlines()) <= 6
    assert "Traceback" not in result.stderr
    return result.stderr


def test_the_summarys_curl_line_works(served):
    command = shlex.split(re.search(r"  (curl .*)", served.process.output)[1])
    assert '"completion_tokens"' in subprocess.check_output(command, text=True)


def test_workers_have_their_own_cores_and_every_socket_is_on_loopback(served):
    pids = [served.worker(role)["pid"] for role in ("prefill", "decode")]
    prefill, decode = map(os.sched_getaffinity, pids)
    assert prefill | decode == os.sched_getaffinity(0)
    assert not prefill & decode or len(prefill | decode) == 1
    supervisor = psutil.Process(served.process.popen.pid)
    others = [child for child in supervisor.children() if child.pid not in pids]
    assert [os.sched_getaffinity(child.pid) for child in others] == [prefill] * 3
    sockets = [found for child in children(served.process) for found in child.net_connections()]
    hosts = {found.laddr.ip for found in sockets}
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_worker_listens_on_nothing_but_its_grpc_port(served):
    served.generate([5] * 40, max_tokens=1)
    for worker in served.workers():
        assert len(listening_ports(worker["pid"])) == 1


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(tiny, signum, tmp_path):
    with Served(tiny("llama"), *SMALL, env={"TMPDIR": str(tmp_path)}, launch=forked) as cluster:
        family = children(cluster.process)
        assert len(family) == 5
        cluster.process.popen.send_signal(signum)
        assert cluster.process.popen.wait(20) == (-signum if signum == signal.SIGKILL else 0)
        eventually(lambda: all(map(is_gone, family)))
        assert "Traceback" not in cluster.process.output


def test_ctrl_c_while_loading_leaves_nothing(tiny):
    with Process([*KVRELAY, "serve", tiny("llama"), *ANY_PORTS, *SMALL], launch=forked) as process:
        eventually(lambda: len(children(process)) == 3)
        family = children(process)
        process.popen.send_signal(signal.SIGINT)
        assert process.popen.wait(20) == 0
        eventually(lambda: all(map(is_gone, family)))


def test_every_child_is_restarted_and_sigterm_lets_a_stream_finish(tiny, tmp_path):
    with Served(tiny("llama"), *SMALL, env={"TMPDIR": str(tmp_path)}, launch=forked) as cluster:
        expected = cluster.generate([5], max_tokens=500)
        stream = cluster.stream([5], max_tokens=500)
        first = next(stream)
        os.kill(cluster.worker("decode")["pid"], signal.SIGSEGV)
        assert Reply.of([first, *stream]) == expected
        cluster.process.expect(r"decode-0 \(pid \d+\) was killed by SIGSEGV")

        family = children(cluster.process)
        for child in family:
            child.kill()

        def whole_again():
            with suppress(httpx.HTTPError):
                return len(cluster.ready(None)) == 2 and cluster.cluster()["redis"] == "connected"

        eventually(lambda: all(map(is_gone, family)))
        eventually(whole_again)
        body = {"prompt": [5], "max_tokens": 500, "temperature": 0, "ignore_eos": True}
        with cluster.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            cluster.process.popen.terminate()
            *events, last = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == expected.text
        assert (last, cluster.process.popen.wait(20)) == ("[DONE]", 0)


def test_a_childs_failure_to_start_is_told_by_its_cause(tiny):
    command = [*KVRELAY, "serve", tiny("llama"), *ANY_PORTS, *SMALL]
    with Process(command, env={"UCX_TLS": "nonesuch"}, launch=forked_into()) as process:
        assert process.popen.wait(100) == 1
        assert process.output.count("NIXL could not start") == 1
        assert "Correct or unset UCX_TLS=nonesuch." in process.output
        assert "Traceback" not in process.output


def test_damaged_weights_fail_the_request_and_not_the_server(llama_copy):
    for shard in llama_copy.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        if "model.embed_tokens.weight" in tensors:
            tensors["model.embed_tokens.weight"][7] = torch.nan
            save_file(tensors, shard)
    with Cluster(llama_copy, *SMALL) as cluster:
        expected = cluster.generate([5] * 21, logit_bias={7: -100})
        with pytest.raises(grpc.RpcError, match="NaN"):
            # This prompt leaves NaN in every page.
            cluster.generate([7] * 500)
        assert cluster.generate([5] * 21, logit_bias={7: -100}) == expected
        cluster.settle()


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port_stops_the_start(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = refusal("serve", tiny("llama"), *ANY_PORTS, flag, port)
    assert f"127.0.0.1:{port} is already in use" in said
    assert flag in said


@pytest.mark.parametrize("command", [["serve", *ANY_PORTS], ["decode"]])
def test_an_unknown_architecture_stops_the_start(llama_copy, command):
    edit_json(llama_copy / "config.json", model_type="mamba", architectures=["MambaForCausalLM"])
    assert "Unsupported architecture MambaForCausalLM" in refusal(*command, llama_copy)


def test_a_misshapen_tensor_stops_the_start(llama_copy):
    edit_json(llama_copy / "config.json", vocab_size=301)
    assert "lm_head.weight has shape [300, 72]" in refusal("serve", llama_copy, *ANY_PORTS)


def test_an_unreachable_redis_is_named_without_its_password(tiny):
    place = f"127.0.0.1:{free_port()}"
    said = refusal("serve", tiny("llama"), *ANY_PORTS, "--redis-url", f"redis://:secret@{place}")
    assert f"Cannot use Redis at redis://{place}" in said
    assert "secret" not in said


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["serve", "./nowhere", *ANY_PORTS], 1, "no folder ./nowhere"),
        (["serve"], 2, "name one model"),
        (["serve", "m", "--decode-workers", "0"], 2, "--decode-workers"),
        (["serve", "m", "--no-such-flag"], 2, "--no-such-flag"),
        (["router"], 2, "--redis-url"),
    ],
)
def test_wrong_usage_is_explained(args, status, cause):
    assert cause in refusal(*args, status=status)

"""Two Ray nodes with logical GPUs. Run it in network and pid namespaces of its own."""

import fcntl
import os
import signal
import socket
import struct
import sys
import tempfile
from pathlib import Path

from ray.cluster_utils import Cluster

from support.front import Reply, eventually
from support.processes import ANY_PORTS, Served, run_kvrelay
from support.shapes import save_shape

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
SIXTEEN_GPUS = [
    *("--distributed-executor-backend", "ray", "--tensor-parallel-size", 8),
    *("--data-parallel-size", 2, "--enable-expert-parallel", "--max-model-len", 512),
    "--enforce-eager",
]


def bring_up_loopback():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def start_nodes(scratch):
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": scratch}
    nodes = Cluster()
    small = {"num_cpus": 0, "object_store_memory": 80 << 20, "include_dashboard": False}
    small |= {"no_monitor": True, "include_log_monitor": False}  # Each is a process of its own.
    for gpus in (2, 1):
        nodes.add_node(num_gpus=gpus, node_ip_address="127.0.0.1", **small)
    os.environ["RAY_ADDRESS"] = nodes.address
    return nodes


def check_that_missing_gpus_are_named(scratch):
    refused = run_kvrelay(
        "serve", save_shape(Path(scratch), "deepseek-v2-lite"), *SIXTEEN_GPUS, *ANY_PORTS
    )
    assert refused.returncode == 1, refused
    for words in ("needs 16 GPUs (32 with", "has 3 free", "2 of 2 free", "1 of 1 free"):
        assert words in refused.stderr, refused.stderr
    assert len(refused.stderr.splitlines()) <= 15, refused.stderr


def check_that_a_stream_outlives_its_worker(model, scratch):
    flags = ["--distributed-executor-backend=ray", "--decode-tensor-parallel-size=2"]
    # The folder is relative to where `serve` starts, which is not where Ray runs the ranks.
    flags += ["--kv-offloading-size=8M", "--kv-disk-cache=kv", "--kv-disk-cache-size=8M"]
    os.chdir(scratch)
    with Served(model, *flags, "--kv-cache-tokens=1024", "--disaggregate=always") as cluster:
        request = {"prompt": list(range(50)), "max_tokens": 80}
        expected = cluster.generate(**request)
        decode = cluster.worker("decode")
        assert decode["transfer"]["bytes_received"] and not decode["prompt_tokens_computed"]
        assert {"host", "disk"} <= set(decode["tiers"])
        eventually(lambda: list(Path(scratch).glob("kv/*/*.page")))
        stream = cluster.stream(**request)
        first = next(stream)
        os.kill(decode["pid"], signal.SIGKILL)
        assert Reply.of([first, *stream]).ids == expected.ids
        assert cluster.counts()["migrations"] == 1
        eventually(lambda: "was killed by SIGKILL" in cluster.process.output)


def main(model, scratch):
    bring_up_loopback()
    nodes = start_nodes(scratch)
    check_that_missing_gpus_are_named(scratch)
    check_that_a_stream_outlives_its_worker(model, scratch)
    nodes.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        main(sys.argv[1], folder)

"""Workers on one host hand KV over with no port but gRPC's, or say why they cannot."""

import subprocess
from importlib.util import find_spec

import pytest

from support import forked_children
from support.faults import sampled
from support.forks import forked, forked_with_torch
from support.front import eventually
from support.namespaces import after_mounting, in_namespaces
from support.ports import listening_ports
from support.processes import KVRELAY, Services
from support.without_cma import WITHOUT_CMA

SMALL = "--kv-cache-tokens=512"


def front_of(services, workers):
    front = services.start_front("--disaggregate=always")
    eventually(lambda: len(front.ready(None)) == len(workers))
    return front


def test_several_ranks_hand_over_with_no_further_port_even_where_cma_is_forbidden(tiny):
    # The decode worker's ranks are fresh interpreters, as they are for users.
    starts = {
        "decode": (find_spec("kvrelay.__main__").origin, subprocess.Popen),
        "prefill": (forked_children.__file__, forked_with_torch),
    }
    flags = [tiny("llama"), SMALL, "-tp", 2]
    with Services(launch=forked) as services:
        workers = [
            services.start(role, *flags, program=[*WITHOUT_CMA, script], launch=launch)
            for role, (script, launch) in starts.items()
        ]
        assert all(worker.address for worker in workers)
        front = front_of(services, workers)
        assert len(front.generate(**sampled(1, 200, max_tokens=8)).ids) == 8
        assert front.worker("decode")["prompt_tokens_computed"] == 0
        for worker in workers:
            assert listening_ports(worker.popen.pid) == [int(worker.address.rpartition(":")[2])]
            assert "because process_vm_writev is forbidden here" in worker.output


def test_a_worker_that_shared_memory_cannot_reach_is_explained_and_requests_are_served(tiny):
    apart = [*in_namespaces("--ipc"), *KVRELAY]
    with Services(launch=forked) as services:
        (prefill,) = services.start_workers(("prefill", tiny("llama"), SMALL))
        (decode,) = services.start_workers(
            ("decode", tiny("llama"), SMALL), program=apart, launch=subprocess.Popen
        )
        front = front_of(services, [prefill, decode])
        assert len(front.generate(**sampled(1, max_tokens=8)).ids) == 8
        assert "For others, set UCX_TLS=tcp on both." in prefill.output


@pytest.mark.parametrize(
    ("setting_up", "cause"),
    [
        ("export UCX_NET_DEVICES=nosuch0:1", "UCX_NET_DEVICES=nosuch0:1 names no device"),
        ("export UCX_TLS=cma", "Correct or unset UCX_TLS=cma."),
        ("export UCX_MM_ERROR_HANDLING=n", "Correct or unset UCX_MM_ERROR_HANDLING=n."),
        ("mount -t tmpfs -o size=1m none /dev/shm", "16 MiB that it can write in /dev/shm"),
    ],
)
def test_a_setting_that_stops_ucx_is_named(tiny, setting_up, cause):
    command = [*after_mounting(setting_up), *KVRELAY, "decode", tiny("llama"), SMALL]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    assert cause in done.stderr.rpartition("kvrelay: ")[2]
    assert "Traceback" not in done.stderr

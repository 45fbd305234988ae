"""`kvrelay gateway` as a command: whom it serves, and several processes on one port."""

import signal
import socket
from contextlib import contextmanager

import httpx
import psutil
import pytest

from support.forks import forked
from support.front import eventually
from support.launcher import forked_into, run_forked
from support.processes import KVRELAY, Process, is_gone

GATEWAY = ["gateway", "--router", "127.0.0.1:1"]


@contextmanager
def two_gateways():
    with Process(
        [*KVRELAY, *GATEWAY, "--port", 0, "--api-server-count", 2], launch=forked_into()
    ) as supervisor:
        supervisor.expect(r"(?s)Ready at.*Ready at")
        yield supervisor, psutil.Process(supervisor.popen.pid).children()


def is_refused(host, port):
    try:
        socket.create_connection((host, port)).close()
    except ConnectionRefusedError:
        return True
    return False


def test_a_foreign_page_or_host_is_refused_before_anything_is_generated(scripted):
    def post(**headers):
        # A page may send this type with no preflight.
        headers["content-type"] = "text/plain"
        return scripted.http.post("/v1/completions", content='{"prompt": "a"}', headers=headers)

    assert post().status_code == post(origin=scripted.url).status_code == 200
    assert post(host="localhost:8000", origin="http://localhost:8000").status_code == 200
    for headers, flag in [
        ({"origin": "https://other.test"}, "--allowed-origins"),
        ({"host": "other.test", "origin": "http://other.test"}, "--allowed-hosts"),
    ]:
        response = post(**headers)
        assert response.status_code == 403
        assert flag in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers
        assert scripted.http.get("/cluster", headers=headers).status_code == 403
    preflight = {"origin": "https://other.test", "access-control-request-method": "POST"}
    assert scripted.http.options("/v1/completions", headers=preflight).status_code == 400


def test_named_hosts_and_origins_are_served():
    named = ["--allowed-hosts", "llm.test", "--allowed-origins", '["http://app.test"]']
    with Process(
        [*KVRELAY, *GATEWAY, "--port", 0, "--root-path=/llm", *named], launch=forked
    ) as gateway:
        headers = {"host": "llm.test", "origin": "http://app.test"}
        response = httpx.get(f"http://{gateway.address}/llm/version", headers=headers)
    assert response.status_code == 200
    assert response.headers["access-control-allow-origin"] == "http://app.test"


def test_gateways_keep_their_port_to_themselves_and_finish_a_request_after_sigterm():
    with two_gateways() as (supervisor, gateways):
        host, port = supervisor.address.split(":")
        assert len(gateways) == 2
        second = run_forked(*GATEWAY, "--port", port, "--api-server-count", 2)
        assert second.returncode == 1
        assert f"{supervisor.address} is already in use" in second.stderr

        with socket.create_connection((host, port), timeout=60) as client:
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
                b"Expect: 100-continue\r\nContent-Length: 1\r\n\r\n"
            )
            assert b" 100 " in client.recv(1024)
            supervisor.popen.terminate()
            eventually(lambda: is_refused(host, port))
            client.sendall(b"{")
            assert b" 400 " in client.recv(1024)
        assert supervisor.popen.wait(30) == 0
        assert all(map(is_gone, gateways))


def test_when_one_gateway_ends_all_do():
    with two_gateways() as (supervisor, gateways):
        gateways[0].kill()
        assert supervisor.popen.wait(30) == 1
        assert f"(pid {gateways[0].pid}) was killed by SIGKILL" in supervisor.output
        assert all(map(is_gone, gateways))


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_no_gateway_outlives_the_command(signum, status):
    with two_gateways() as (supervisor, gateways):
        supervisor.popen.send_signal(signum)
        assert supervisor.popen.wait(30) == status
        eventually(lambda: all(map(is_gone, gateways)))

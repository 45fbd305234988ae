"""With no flags, other sites' pages are refused, and nothing starts with a missing secret."""

import pytest

from kvrelay.cli import flags
from kvrelay.errors import StartError
from kvrelay.launch.spawn import service_command
from kvrelay.services.gateway.origins import OriginCheck
from kvrelay.services.runtime import network, security
from support.processes import run_kvrelay

GATEWAY = ["gateway", "--router", "127.0.0.1:1"]
ROUTER = ["router", "--worker", "127.0.0.1:1"]


def is_served(listen_host, given=(), **headers):
    config = flags.parse([*GATEWAY, *given])
    # A supervisor hands the config to its gateways in this way.
    options = flags.parse(service_command(config, launcher=[]))
    raw = {name.replace("_", "-").encode(): value.encode() for name, value in headers.items()}
    return OriginCheck(listen_host, options).refusal(raw) is None


def test_which_hosts_are_served():
    local = ["localhost", "LOCALHOST.:80", "a.localhost", "127.0.0.2:1", "[::1]:8000", "0.0.0.0:80"]
    foreign = [
        "a.test",
        "localhost.a.test",
        "127.0.0.1.a.test",
        "a.test@localhost",
        "10.1.2.3",
        "[",
    ]
    for host in local + foreign:
        assert is_served("127.0.0.1", host=host) == (host in local), host
        assert is_served("0.0.0.0", host=host)
    assert is_served("127.0.0.1")  # HTTP/1.0 has no Host header.

    for names in (["a.test", "*.b.test"], ["a.test,*.b.test"], ['["A.test:80", "*.b.test"]']):
        given = ["--allowed-hosts", *names]
        for listen_host in ("127.0.0.1", "0.0.0.0"):
            for host in ("a.test:8000", "x.b.test", "localhost"):
                assert is_served(listen_host, given, host=host)
            assert not is_served(listen_host, given, host="xb.test")
        # A kubelet's probe names the pod's address.
        assert is_served("0.0.0.0", given, host="10.1.2.3:8000")
    with pytest.raises(SystemExit):
        flags.parse([*GATEWAY, "--allowed-hosts", "https://a.test"])


def test_which_origins_are_served():
    here = "127.0.0.1:8000"
    for headers in [
        {"host": here, "origin": f"http://{here}"},
        {"host": here, "origin": "https://proxy.test", "sec_fetch_site": "same-origin"},
        {"host": here, "origin": "http://proxy.test:81", "x_forwarded_host": "proxy.test:81"},
        {"host": "proxy.test", "origin": "http://proxy.test:81"},
    ]:
        assert is_served("0.0.0.0", **headers), headers
    for headers in [
        {"host": here, "origin": "null"},
        {"host": here, "origin": "http://127.0.0.1:3000"},
        {"host": "localhost", "origin": "http://localhost:3000"},
        {"host": "a.test", "origin": "https://a.test:81", "sec_fetch_site": "same-site"},
        {"host": here, "origin": "http://other.test", "x_forwarded_host": "proxy.test"},
    ]:
        assert not is_served("0.0.0.0", **headers), headers
        assert is_served("0.0.0.0", ["--allowed-origins", '["*"]'], **headers)


@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_secret_is_refused_by_name(empty, monkeypatch):
    for command, variable in [
        (["serve", "m"], "KVRELAY_API_KEY"),
        (["plan", "m"], "VLLM_API_KEY"),
        (GATEWAY, "KVRELAY_API_KEY"),
        (["gateway"], "KVRELAY_REDIS_URL"),
        (["decode", "m"], "KVRELAY_CLUSTER_TOKEN"),
        (ROUTER, "KVRELAY_CLUSTER_TOKEN"),
        (["status"], "KVRELAY_API_KEY"),
    ]:
        with (
            monkeypatch.context() as patch,
            pytest.raises(StartError, match=f"{variable} is empty"),
        ):
            patch.setenv(variable, empty)
            flags.parse(command)
    for given in (["--api-key", "good"], ["--cluster-token"], ["--redis-url"]):
        with pytest.raises(StartError, match=f"{given[0]} is empty"):
            flags.parse(["serve", "m", *given, empty])
    with pytest.raises(StartError, match="--redis-url has an empty password"):
        flags.parse(["serve", "m", "--redis-url", f"redis://:{empty}@127.0.0.1:6379"])


@pytest.mark.parametrize("value", ["", "null", '""', '" "', "[]"])
@pytest.mark.parametrize("name", ["api-key", "cluster_token", "redis-url"])
def test_an_empty_secret_in_a_config_file_is_refused_with_its_line(name, value, tmp_path, capsys):
    config = tmp_path / "config.yaml"
    config.write_text(f"port: 1\n{name}: {value}\n")
    with pytest.raises(SystemExit):
        flags.parse(["serve", "m", "--config", str(config)])
    assert f"{config}, line 2: --{name.replace('_', '-')} " in capsys.readouterr().err


def test_an_empty_key_ends_the_command_with_one_line(monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", "")
    result = run_kvrelay(*GATEWAY, "--port", 0)
    assert result.returncode == 1
    assert result.stderr.startswith("kvrelay: KVRELAY_API_KEY is empty.")


def test_a_router_beyond_loopback_needs_a_cluster_token():
    result = run_kvrelay(*ROUTER, "--host=0.0.0.0", "--grpc-port=0")
    assert result.returncode == 1
    assert "KVRELAY_CLUSTER_TOKEN" in result.stderr


@pytest.mark.parametrize("command", [["prefill", "m"], ["decode", "m"], ROUTER])
def test_no_port_beyond_loopback_is_opened_without_a_token(command, monkeypatch):
    monkeypatch.setattr(security, "_policy", security.Policy())  # This restores it afterwards.
    security.configure(flags.parse(command))
    network.bind("localhost", 0, "--grpc-port").close()
    with pytest.raises(StartError, match="needs a cluster token"):
        network.bind("0.0.0.0", 0, "--master-port")
    security.configure(flags.parse([*command, "--cluster-token", "token"]))
    network.bind("0.0.0.0", 0, "--master-port").close()  # It never accepts a connection.

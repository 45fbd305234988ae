"""Keys, the cluster token, TLS and what stays out of logs, on real clusters."""

import re
import ssl
from contextlib import ExitStack
from pathlib import Path

import grpc
import httpx
import openai
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.client import Client
from kvrelay.launch.host import find_redis_server
from kvrelay.proto.v1 import worker_pb2, worker_pb2_grpc
from support.forks import forked
from support.front import eventually
from support.processes import KVRELAY, Process, Served, free_port

KEY = "sk-first-key"
OTHER_KEY = "sk-second-key"
PASSWORD = "redis-password"


@pytest.fixture(scope="module")
def locked(scripted_folder, pem):
    """A cluster with keys, TLS, two gateways, and a Redis that has a password and TLS."""
    port = free_port()
    settings = ["--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--requirepass", PASSWORD]
    settings += ["--tls-cert-file", pem.cert, "--tls-key-file", pem.key, "--tls-auth-clients", "no"]
    options = [*pem.flags, "--api-server-count", 2, "--allowed-origins", '["http://app.test"]']
    options += ["--redis-url", f"rediss://:{PASSWORD}@127.0.0.1:{port}?ssl_ca_certs={pem.ca}"]
    options += ["--kv-cache-tokens", 1024, "--api-key", KEY, OTHER_KEY]
    with Process([find_redis_server(), *settings, "--save", ""]) as redis:
        redis.expect("Ready to accept")
        with Served(scripted_folder, *options, launch=forked) as cluster:
            cluster.http.close()
            cluster.http = httpx.Client(base_url=cluster.url, verify=pem.context, timeout=120)
            cluster.children = psutil.Process(cluster.process.popen.pid).children(recursive=True)
            yield cluster


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_every_route_but_the_probes_needs_a_key(locked):
    paths = locked.http.get("/openapi.json", headers=bearer(KEY)).json()["paths"]
    routes = {(method, path) for path in paths for method in paths[path]}
    routes |= {("get", path) for path in ("/openapi.json", "/metrics", "/health/../cluster")}
    for headers in ({}, bearer("wrong"), bearer(KEY[:-1]), {"authorization": KEY}):
        answered = {
            path
            for method, path in routes
            if locked.http.request(method, path, headers=headers).status_code != 401
        }
        assert answered == {"/health", "/ready", "/ping"}
    assert locked.http.get("/ready").status_code == 200


def test_the_sdk_works_over_tls_with_either_key(locked, pem):
    def complete(key):
        client = openai.DefaultHttpxClient(verify=pem.context)
        with openai.OpenAI(base_url=f"{locked.url}/v1", api_key=key, http_client=client) as sdk:
            return sdk.completions.create(model="", prompt="<think>", max_tokens=1).choices[0].text

    assert complete(KEY) == complete(OTHER_KEY) == "I need"
    with pytest.raises(openai.AuthenticationError) as failure:
        complete("wrong")
    assert failure.value.code == "invalid_api_key"
    assert locked.http.get("/cluster", headers=bearer(KEY)).json()["redis"] == "connected"


@pytest.mark.parametrize(("origin", "status"), [("http://app.test", 200), ("http://no.test", 400)])
def test_a_preflight_needs_no_key(locked, origin, status):
    headers = {"origin": origin, "access-control-request-method": "POST"}
    assert locked.http.options("/v1/completions", headers=headers).status_code == status


def test_grpc_needs_tls_and_the_key_except_for_health(locked, pem):
    def model_info(**options):
        with Client(locked.grpc_address, **options) as client:
            return client.model_info()

    assert model_info(tls=pem.grpc, api_key=OTHER_KEY).vocab_size
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        model_info(tls=pem.grpc)
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        model_info(api_key=KEY)
    with grpc.secure_channel(locked.grpc_address, pem.grpc) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


def logs_of(cluster):
    folder = Path(re.search(r"Logs +(\S+)", cluster.process.output)[1])
    return {log.stem: log.read_text() for log in folder.glob("*.log")}


def token_of(cluster):
    (token,) = {child.environ().get("KVRELAY_CLUSTER_TOKEN") for child in cluster.children} - {None}
    return token


def test_a_worker_answers_only_to_the_cluster_token(locked):
    address = re.search(r"Ready at (\S+)", logs_of(locked)["decode-0"])[1]
    with grpc.insecure_channel(address) as channel:
        worker = worker_pb2_grpc.WorkerStub(channel)
        handoff = worker_pb2_grpc.HandoffStub(channel)
        lending = worker_pb2_grpc.LendingStub(channel)
        proof = list(bearer(token_of(locked)).items())
        assert worker.Describe(worker_pb2.Empty(), metadata=proof).role == "decode"
        for metadata in ([], list(bearer(KEY).items())):
            for call in (handoff.Link, worker.Session):
                with pytest.raises(grpc.RpcError, match="--cluster-token"):
                    next(call(iter([]), metadata=metadata))
            with pytest.raises(grpc.RpcError, match="--cluster-token"):
                lending.Fetch(worker_pb2.FetchRequest(), metadata=metadata)


def test_secrets_and_prompts_are_in_no_log_and_no_childs_arguments(locked):
    for fields in ({}, {"guided_regex": "(my diary"}, {"max_tokens": 9999}):
        body = {"prompt": "my diary"} | fields
        locked.http.post("/v1/completions", json=body, headers=bearer(KEY))
    arguments = [word for child in locked.children for word in child.cmdline()]
    seen = "\n".join([locked.process.output, *logs_of(locked).values(), *arguments])
    assert re.search(r"api.server.count\W+2", seen) and "Ready at" in seen
    for secret in (KEY, OTHER_KEY, PASSWORD, token_of(locked), "my diary"):
        assert secret not in seen


def test_both_gateways_take_connections(locked, pem):
    gateways = [child for child in locked.children if "gateway" in child.cmdline()]
    assert len(gateways) == 2
    with ExitStack() as stack:
        ports = set()
        for _ in range(24):
            client = stack.enter_context(httpx.Client(verify=pem.context, timeout=120))
            stream = client.get(f"{locked.url}/ready").extensions["network_stream"]
            ports.add(stream.get_extra_info("client_addr")[1])
        for gateway in gateways:
            peers = [connection.raddr for connection in gateway.net_connections("tcp")]
            assert ports & {peer.port for peer in peers if peer}


def test_separate_services_use_secrets_from_the_environment_and_mutual_tls(scripted_folder, pem):
    secrets = {"KVRELAY_CLUSTER_TOKEN": "shared", "VLLM_API_KEY": KEY}
    mutual = [*pem.flags, "--ssl-ca-certs", pem.ca, "--ssl-cert-reqs", 2]
    with ExitStack() as stack:

        def start(*args, env=secrets):
            return stack.enter_context(Process([*KVRELAY, *args], env, launch=forked))

        decode = start("decode", scripted_folder, "--colocated", "--kv-cache-tokens", 1024)
        router_args = ["router", "--grpc-port", 0, "--worker", decode.address]
        stranger = start(*router_args, env={})
        router = start(*router_args, *mutual)
        behind = ["--router", router.address, "--router-ca-certs", pem.ca]
        gateway = start("gateway", "--port", 0, *behind, *mutual)
        url = f"https://{gateway.address}/v1/models"
        eventually(lambda: "--cluster-token" in stranger.output)

        with pytest.raises(httpx.TransportError):
            httpx.get(url, verify=pem.context)
        with (
            Client(router.address, api_key=KEY, tls=pem.grpc) as client,
            pytest.raises(grpc.RpcError),
        ):
            client.model_info()
        context = ssl.create_default_context(cafile=pem.ca)
        context.load_cert_chain(pem.cert, pem.key)
        assert httpx.get(url, verify=context, timeout=60).status_code == 401
        eventually(
            lambda: httpx.get(url, verify=context, headers=bearer(KEY), timeout=60).is_success
        )

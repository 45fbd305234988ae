"""The Dockerfile and the compose files. No image is built: each service runs from its own command
and environment, in namespaces of its own.
"""

import json
import os
import re
import tomllib

import httpx
import pytest
import yaml

from kvrelay.cli import flags
from support.containers import Network
from support.faults import sampled
from support.front import Front, eventually
from support.tools import ROOT, output_of, tool

DEPLOY = ROOT / "deploy"
ROLES = ("prefill", "decode", "router", "gateway")
KEY = "it's:a\"key#"
POOL = ["--kv-cache-tokens=2048", "--max-num-batched-tokens=64"]


def compose(*files, **variables):
    command = [tool("docker-compose"), *(f"--file={DEPLOY / name}" for name in files)]
    command += ["--profile=monitoring", "config", "--format=json"]
    return json.loads(output_of(*command, env={"PATH": os.environ["PATH"], **variables}))


@pytest.fixture(scope="module")
def up(tiny, tmp_path_factory):
    """`docker compose up --scale decode=2`, with keys and Prometheus."""
    folder = tmp_path_factory.mktemp("compose")
    config = compose(
        "compose.yaml",
        MODEL=str(tiny("llama")),
        WORKER_ARGS=" ".join(POOL),
        ROUTER_ARGS="--disaggregate always",
        KVRELAY_API_KEY=KEY,
        KVRELAY_CLUSTER_TOKEN="token",
    )
    services = {name: config["services"][name] for name in ("redis", *ROLES)}
    services["decode-2"] = services["decode"]
    with Network(folder) as network:
        for name in (*services, "prometheus"):
            network.add(name)
        network.start("redis", services["redis"]["command"])
        network.config, network.folder, network.services = config, folder, services
        eventually(lambda: healthy(network, "redis"))
        processes = []
        for name, service in list(services.items())[1:]:
            environment = {k: v for k, v in service["environment"].items() if v is not None}
            processes.append(network.start(name, ["kvrelay", *service["command"]], environment))
        assert all(process.address for process in processes)
        grpc_address, http_address = (
            network.publish(name, services[name]["ports"][0]["target"]) for name in ROLES[2:]
        )
        network.front = network.enter_context(Front(grpc_address, f"http://{http_address}", KEY))
        eventually(lambda: len(network.front.ready(None)) == 3)
        yield network


def healthy(network, name):
    kind, *command = network.services[name]["healthcheck"]["test"]
    return kind == "CMD" and network.check(name, command)


def test_hosts_that_share_only_tcp_give_the_replies_of_one_host(up, keyed):
    requests = [
        sampled(seed, length, max_tokens=20) for seed, length in enumerate((1, 64, 65, 700))
    ]
    before = sum(map(up.received_bytes, ("decode", "decode-2")))
    assert up.front.generate_together(requests) == keyed.generate_together(requests)
    decoders = up.front.workers("decode")
    assert [worker["prompt_tokens_computed"] for worker in decoders] == [0, 0]
    kv_bytes = sum(worker["transfer"]["bytes_received"] for worker in decoders)
    assert sum(map(up.received_bytes, ("decode", "decode-2"))) - before > kv_bytes > 200_000


def test_every_service_passes_its_health_check_and_the_key_is_needed(up):
    assert [name for name in ("redis", *ROLES) if not healthy(up, name)] == []
    assert not up.check("prometheus", up.services["decode"]["healthcheck"]["test"][1:])
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    assert up.front.http.post("/v1/chat/completions", json=body).json()["choices"]
    for path, status in (("/metrics", 401), ("/cluster", 401), ("/", 200)):
        assert httpx.get(up.front.url + path).status_code == status


def test_every_query_of_the_dashboard_finds_data_in_prometheus(up):
    settings = yaml.safe_load(up.config["configs"]["prometheus"]["content"])
    (job,) = settings["scrape_configs"]
    job["scrape_interval"] = "1s"
    (up.folder / "prometheus.yml").write_text(json.dumps(settings))
    paths = [f"--config.file={up.folder}/prometheus.yml", f"--storage.tsdb.path={up.folder}/data"]
    up.start("prometheus", [tool("prometheus"), *paths]).expect("ready to receive")
    (source,) = yaml.safe_load(up.config["configs"]["grafana-data"]["content"])["datasources"]
    url = httpx.URL(source["url"])
    address = up.publish(url.host, url.port)

    def values(query):
        query = query.replace("$job", job["job_name"]).replace("$__rate_interval", "5m")
        answer = httpx.get(f"http://{address}/api/v1/query", params={"query": query}).json()
        assert answer["status"] == "success", answer
        return [series["value"][1] for series in answer["data"]["result"]]

    eventually(lambda: values("kvrelay_router_up"))
    up.front.generate(**sampled(9))
    eventually(lambda: values("rate(kvrelay_request_duration_seconds_count[5m]) > 0"))
    dashboard = json.loads((DEPLOY / "grafana/kvrelay.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) > 20
    assert [query for query in queries if not set(values(query)) - {"NaN"}] == []


def test_the_gpu_override_gives_each_worker_its_own_cards_and_ports_stay_on_loopback():
    services = compose("compose.yaml", "compose.gpu.yaml", DECODE_GPUS="2,3")["services"]
    assert [services[role]["build"]["target"] for role in ROLES] == ["cuda", "cuda", "cpu", "cpu"]
    for role, cards in (("prefill", "0"), ("decode", "2,3")):
        assert services[role]["environment"]["CUDA_VISIBLE_DEVICES"] == cards
        assert services[role]["deploy"]["resources"]["reservations"]["devices"]
        assert "ports" not in services[role]
    for role in ROLES:
        args = flags.parse([*services[role]["command"], "--redis-url=redis://redis"])
        assert args.shutdown_timeout < int(services[role]["stop_grace_period"].rstrip("s"))
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_dockerfile_names_what_exists_and_ends_as_a_plain_user():
    text = (DEPLOY / "Dockerfile").read_text()
    stages = dict(re.findall(r"(?ms)^FROM \S+ AS (\S+)$(.*?)(?=^FROM|\Z)", text))
    for target in ("cpu", "cuda"):
        assert stages[target].rstrip().endswith("\nUSER 10001:10001")
        assert re.search(r"--from=(\S+)", stages[target])[1] in stages
    for copied in " ".join(re.findall(r"(?m)^COPY ([^-].*) \S+$", text)).split():
        assert (ROOT / copied).exists()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = ",".join(re.findall(r"'\.\[(.*)\]'", text)).split(",")
    assert {"cuda"} <= set(extras) <= set(project["optional-dependencies"])
    assert flags.parse(json.loads(re.search(r"(?m)^CMD (.*)", text)[1])).command == "serve"

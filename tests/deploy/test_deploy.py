"""The Dockerfile and the compose files. No image is built: each service runs from its own command
and environment, in namespaces of its own.
"""

import importlib.util
import json
import os
import re
import shlex
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
import redis
import yaml

from kvrelay.cli import flags
from kvrelay.client import Client
from kvrelay.launch.host import find_redis_server
from kvrelay.proto.v1 import worker_pb2, worker_pb2_grpc
from support.containers import Network
from support.faults import held_http_stream, router_info, sampled
from support.front import Front, eventually
from support.holding import Hold
from support.processes import Process, free_port
from support.tools import ROOT, output_of, tool

DEPLOY = ROOT / "deploy"
ROUTERS = ("router", "second-router")
KVRELAY_SERVICES = ("prefill", "decode", *ROUTERS, "gateway")
KEY = "it's:a\"key#"
POOL = ["--kv-cache-tokens=2048", "--max-num-batched-tokens=64"]


def compose(*files, **variables):
    command = [tool("docker-compose"), *(f"--file={DEPLOY / name}" for name in files)]
    command += ["--profile=monitoring", "config", "--format=json"]
    return json.loads(output_of(*command, env={"PATH": os.environ["PATH"], **variables}))


def as_engine(service, volume):
    """The container's command and environment, with folders in place of its volumes."""
    assert "/secrets" in [mount["target"] for mount in service["volumes"]]
    words = [*(service.get("entrypoint") or []), *service["command"]]
    command = [word.replace("$$", "$").replace("/secrets", str(volume)) for word in words]
    command = [word.replace("=/kv-cache", f"={volume.with_name('kv-cache')}") for word in command]
    given = {name: value for name, value in service["environment"].items() if value is not None}
    return command, given | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def make_secrets(config, volume):
    volume.mkdir(exist_ok=True)
    command, environment = as_engine(config["services"]["secrets"], volume)
    output_of(*command, env=environment)


@pytest.fixture(scope="module")
def up(tiny, tmp_path_factory):
    """`docker compose up --scale decode=2`, with a key, tiers, stored responses and Prometheus."""
    folder = tmp_path_factory.mktemp("compose")
    config = compose(
        "compose.yaml",
        MODEL=str(tiny("llama")),
        WORKER_ARGS=" ".join(POOL),
        ROUTER_ARGS="--disaggregate always",
        KVRELAY_API_KEY=KEY,
        RESPONSE_STORE_TTL="600",
        KV_OFFLOADING_SIZE="0.01",
        KV_DISK_CACHE_SIZE="0.02",
    )
    make_secrets(config, volume := folder / "volume")
    services = {name: config["services"][name] for name in ("redis", *KVRELAY_SERVICES)}
    hold = Hold(folder)
    services["decode"]["entrypoint"] = [
        word.replace("exec kvrelay", f"exec {shlex.join(hold.program)}")
        for word in services["decode"]["entrypoint"]
    ]
    services["decode-2"] = services["decode"]
    with Network(folder) as network:
        for name in (*services, "prometheus"):
            network.add(name)
        network.start("redis", *as_engine(services["redis"], volume))
        network.config = config
        network.folder = folder
        network.hold = hold
        network.services = services
        eventually(lambda: healthy(network, "redis"))
        processes = []
        for name, service in list(services.items())[1:]:
            processes.append(network.start(name, *as_engine(service, volume)))
        assert all(process.address for process in processes)
        network.published = {
            name: network.publish(name, services[name]["ports"][0]["target"])
            for name in (*ROUTERS, "gateway")
        }
        front = Front(network.published["router"], f"http://{network.published['gateway']}", KEY)
        network.front = network.enter_context(front)
        eventually(lambda: all(ready_workers(network, router) == 3 for router in ROUTERS))
        yield network


def ready_workers(network, router):
    workers = router_info(network.published[router], KEY).workers
    return [worker.state for worker in workers].count("ready")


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


def test_workers_in_separate_containers_share_the_disk_cache(up):
    def pages_on_disk():
        return [worker["tiers"]["disk"]["pages"] for worker in up.front.workers()]

    up.front.generate(**sampled(20, 100, max_tokens=2))
    # One of the decode workers has had no part in this request.
    eventually(lambda: len(set(pages := pages_on_disk())) == 1 and pages[0])


def test_every_service_passes_its_health_check_and_the_key_is_needed(up):
    assert [name for name in ("redis", *KVRELAY_SERVICES) if not healthy(up, name)] == []
    assert not up.check("prometheus", up.services["decode"]["healthcheck"]["test"][1:])
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    assert up.front.http.post("/v1/chat/completions", json=body).json()["choices"]
    for path, status in (("/metrics", 401), ("/cluster", 401), ("/", 200)):
        assert httpx.get(up.front.url + path).status_code == status


def test_a_stream_outlives_the_router_that_carries_it(up):
    with held_http_stream(up.front, up.hold):
        (carrier,) = [
            name for name in ROUTERS if router_info(up.published[name], KEY).requests.open
        ]
        up.kill(carrier)
    up.front.settle()

    # An engine would have restarted it sooner, but the stream was to need the other router.
    assert up.start(carrier, *as_engine(up.services[carrier], up.folder / "volume")).address
    eventually(lambda: ready_workers(up, carrier) == 3)
    up.front.client.close()  # Its channel may be waiting to connect again.
    up.front.client = Client(up.front.grpc_address, api_key=KEY)


def test_responses_are_stored_only_if_that_is_asked_for(up):
    body = {"input": "Hi", "max_output_tokens": 16}
    made = up.front.http.post("/v1/responses", json=body).raise_for_status().json()
    assert up.front.http.get(f"/v1/responses/{made['id']}").json() == made
    by_default = compose("compose.yaml")["services"]["gateway"]["command"]
    assert not flags.parse([*by_default, "--redis-url=redis://redis"]).response_store_ttl


def test_the_tiers_and_the_memory_limit_are_off_unless_they_are_given_a_size():
    def workers(**variables):
        services = compose("compose.yaml", **variables)["services"]
        for role in ("prefill", "decode"):
            yield services[role], flags.parse(services[role]["command"])

    for service, options in workers():
        assert (options.host_tier_bytes, options.disk_tier_bytes) == (0, 0)
        assert not int(service.get("mem_limit", 0))
    sizes = {"KV_OFFLOADING_SIZE": "2", "KV_DISK_CACHE_SIZE": "3", "WORKER_MEMORY": "8g"}
    for service, options in workers(**sizes):
        assert (options.host_tier_bytes, options.disk_tier_bytes) == (2 << 30, 3 << 30)
        assert int(service["mem_limit"]) == 8 << 30
        (mount,) = [each for each in service["volumes"] if each["target"] == options.kv_disk_cache]
        assert mount["source"] == "kv-cache" and not mount.get("read_only")
        # A new volume takes its owner and its mode from the image's folder.
        made_private = rf"install -d -o kvrelay -m 700 .*{options.kv_disk_cache}\b"
        assert re.search(made_private, (DEPLOY / "Dockerfile").read_text())


def test_only_the_first_router_takes_a_fixed_port_unless_the_second_is_given_one():
    def host_ports(**variables):
        services = compose("compose.yaml", **variables)["services"]
        return [services[name]["ports"][0].get("published") for name in (*ROUTERS, "gateway")]

    assert host_ports() == ["50051", None, "8000"]
    assert host_ports(GRPC_PORTS="50051-50054") == ["50051-50054", None, "8000"]
    assert host_ports(SECOND_GRPC_PORT="50061") == ["50051", "50061", "8000"]


def test_secrets_that_were_made_up_keep_strangers_from_workers_and_redis(up):
    with grpc.insecure_channel(up.publish("decode", 50052)) as channel:
        describe = worker_pb2_grpc.WorkerStub(channel).Describe
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            describe(worker_pb2.Empty())
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(f"redis://{up.publish('redis', 6379)}").smembers("kvrelay:members")
    volume = up.folder / "volume"
    assert {path.stat().st_mode & 0o777 for path in volume.iterdir()} == {0o600}
    everyone = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    for name in ("KVRELAY_CLUSTER_TOKEN", "REDIS_PASSWORD"):
        assert (volume / name).read_text() not in str(everyone)


def test_the_gateway_refuses_a_foreign_host(up):
    for host, status in (("localhost:8000", 200), ("gateway:8000", 200), ("other.test", 403)):
        assert up.front.http.get("/v1/models", headers={"host": host}).status_code == status


def test_given_secrets_are_used_and_made_up_ones_are_kept(tmp_path):
    def seen_by_a_worker(volume, **variables):
        config = compose("compose.yaml", **variables)
        make_secrets(config, volume)
        (*entrypoint, _), environment = as_engine(
            config["services"]["decode"] | {"command": []}, volume
        )
        show = "printenv KVRELAY_CLUSTER_TOKEN KVRELAY_REDIS_URL"
        words = [word.replace("exec kvrelay", show) for word in entrypoint]
        return output_of(*words, env=environment).splitlines()

    volume = tmp_path / "volume"
    made_up = seen_by_a_worker(volume)
    assert len(made_up[0]) == 48
    assert not set(made_up) & set(seen_by_a_worker(tmp_path / "other"))
    assert seen_by_a_worker(volume, KVRELAY_CLUSTER_TOKEN="", REDIS_PASSWORD="") == made_up

    token, url = seen_by_a_worker(volume, KVRELAY_CLUSTER_TOKEN=KEY, REDIS_PASSWORD=f"{KEY} /@")
    assert token == KEY
    port = free_port()
    place = ["--bind", "127.0.0.1", "--port", port, "--save", ""]
    with Process([find_redis_server(), volume / "redis.conf", *place]) as server:
        server.expect("Ready to accept")
        assert redis.Redis.from_url(url.replace("redis:6379", f"127.0.0.1:{port}")).ping()
        assert redis.Redis("127.0.0.1", port, password=f"{KEY} /@").ping()
    assert seen_by_a_worker(volume) == made_up


def test_no_service_gets_an_empty_variable():
    services = compose("compose.yaml", "compose.gpu.yaml")["services"].values()
    assert "" not in [value for s in services for value in s.get("environment", {}).values()]


def test_every_query_of_the_dashboard_finds_data_in_prometheus(up):
    settings = yaml.safe_load(up.config["configs"]["prometheus"]["content"])
    (job,) = settings["scrape_configs"]
    job["scrape_interval"] = "1s"
    (up.folder / "prometheus.yml").write_text(json.dumps(settings))
    paths = [f"--config.file={up.folder}/prometheus.yml", f"--storage.tsdb.path={up.folder}/data"]
    up.start("prometheus", [tool("prometheus"), *paths]).expect("ready to receive")
    (source,) = yaml.safe_load(up.config["configs"]["grafana-data"]["content"])["datasources"]
    url = httpx.URL(source["url"])
    prometheus = up.enter_context(httpx.Client(base_url=f"http://{up.publish(url.host, url.port)}"))

    def values(query):
        query = query.replace("$job", job["job_name"]).replace("$__rate_interval", "5m")
        answer = prometheus.get("/api/v1/query", params={"query": query}).json()
        assert answer["status"] == "success", answer
        return [series["value"][1] for series in answer["data"]["result"]]

    eventually(lambda: values("kvrelay_router_up"))
    up.front.generate(**sampled(9))
    eventually(lambda: values("rate(kvrelay_request_duration_seconds_count[5m]) > 0"))
    dashboard = json.loads((DEPLOY / "grafana/kvrelay.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) > 20
    assert [query for query in queries if not set(values(query)) - {"NaN"}] == []


def test_the_gpu_override_gives_each_worker_its_own_gpus_and_ports_stay_on_loopback():
    services = compose("compose.yaml", "compose.gpu.yaml", DECODE_GPUS="2,3")["services"]
    targets = [services[name]["build"]["target"] for name in KVRELAY_SERVICES]
    assert targets == ["cuda", "cuda", "cpu", "cpu", "cpu"]
    for role, gpus in (("prefill", "0"), ("decode", "2,3")):
        assert services[role]["environment"]["CUDA_VISIBLE_DEVICES"] == gpus
        assert services[role]["deploy"]["resources"]["reservations"]["devices"]
        assert "ports" not in services[role]
    for name in KVRELAY_SERVICES:
        args = flags.parse([*services[name]["command"], "--redis-url=redis://redis"])
        assert args.shutdown_timeout < int(services[name]["stop_grace_period"].rstrip("s"))
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_dockerfile_names_what_exists_and_ends_as_a_plain_user():
    text = (DEPLOY / "Dockerfile").read_text()
    stages = dict(re.findall(r"(?ms)^FROM \S+ AS (\S+)$(.*?)(?=^FROM|\Z)", text))
    for target in ("cpu", "cuda"):
        assert stages[target].rstrip().endswith("\nUSER 10001:10001")
        assert re.search(r"--from=(\S+)", stages[target])[1] in stages
    assert "\nENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in stages["cuda"]
    for copied in " ".join(re.findall(r"(?m)^COPY ([^-].*) \S+$", text)).split():
        assert (ROOT / copied).exists()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = ",".join(re.findall(r"'\.\[(.*)\]'", text)).split(",")
    assert {"cuda"} <= set(extras) <= set(project["optional-dependencies"])
    assert flags.parse(json.loads(re.search(r"(?m)^CMD (.*)", text)[1])).command == "serve"


def publish(index, name, version, *requirements):
    """An empty wheel, in an index that is a folder."""
    (folder := index / name).mkdir(parents=True, exist_ok=True)
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    links = [f'<a href="{path.name}">{path.name}</a>' for path in folder.glob("*.whl")]
    (folder / "index.html").write_text("<!DOCTYPE html>" + "".join(links))


@pytest.mark.parametrize("torch_index_has", [None, "the pin", "an older one"])
def test_the_dockerfile_takes_only_torch_from_torchs_index(tmp_path, torch_index_has):
    constraints = (ROOT / "constraints.txt").read_text()
    (tmp_path / "constraints.txt").write_text(constraints)
    pins = dict(re.findall(r"(?m)^(\S+)==(\S+)$", constraints))
    default = tmp_path / "default"
    special = tmp_path / "special"
    for name in ("torch", "filelock"):
        publish(default, name, pins[name], *(["filelock"] if name == "torch" else []))
        publish(default, name, "99")
    wanted = {None: pins["torch"], "the pin": f"{pins['torch']}+cpu", "an older one": "2.11.0+cpu"}
    publish(special, "torch", wanted[torch_index_has], "filelock")
    publish(special, "torch", "99+cpu")
    publish(special, "filelock", "1")

    venv.create(tmp_path / "env")
    # The new environment has no pip of its own, so it runs this one's as `pip --python` would.
    pip_runner = Path(importlib.util.find_spec("pip").origin).with_name("__pip-runner__.py")
    pip = f'pip() {{ {tmp_path}/env/bin/python {pip_runner} "$@"; }}'
    step = re.search(
        r"(?ms)^ARG TORCH_INDEX_URL=$.*?^RUN (.*?)\n\n", (DEPLOY / "Dockerfile").read_text()
    )[1]
    environment = {
        "PATH": os.environ["PATH"],
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_INDEX_URL": default.as_uri(),
        "PIP_CONSTRAINT": str(tmp_path / "constraints.txt"),
        "TORCH_INDEX_URL": special.as_uri() if torch_index_has else "",
    }
    output_of("sh", "-c", f"{pip}; {step}", cwd=tmp_path, env=environment)
    installed = sorted(info.stem for info in tmp_path.glob("env/lib/*/site-packages/*.dist-info"))
    assert installed == [f"filelock-{pins['filelock']}", f"torch-{wanted[torch_index_has]}"]

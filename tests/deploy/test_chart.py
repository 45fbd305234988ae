"""The Helm chart: rendered by Helm, checked against Kubernetes's schemas, and run in namespaces."""

import json
import re
import shutil
import subprocess
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import httpx
import kubernetes_validate
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.cli import flags
from support.containers import Network
from support.faults import held_http_stream, router_info, sampled
from support.forks import forked, forked_with_torch
from support.front import Front, eventually
from support.holding import Hold
from support.metrics import Scrape
from support.tools import ROOT, output_of, tool

CHART = ROOT / "deploy/helm/kvrelay"
IMAGE = "--set=image.repository=kvrelay"
SCALED = {"autoscaling": {"enabled": True}}
RDMA = {"runAsUser": 0, "runAsNonRoot": False, "capabilities": {"add": ["IPC_LOCK"]}}
LARGE = {
    "workerArgs": ["--max-model-len", "32768"],
    "modelVolume": {"size": "2Ti", "storageClass": "shared"},
    "kvDiskCache": {"sizeGib": 500, "hostPath": "/mnt/nvme/kvrelay"},
    "secrets": {"redisUrl": "redis://elsewhere", "hfToken": "hf"},
    "redis": {"enabled": False},
    "responseStore": {"ttlSeconds": 2_592_000},
    "gateway": SCALED | {"serviceType": "LoadBalancer", "podAnnotations": {"a": "b"}},
    "prefill": SCALED | {"gpu": True, "tensorParallelSize": 4, "pod": {"nodeSelector": {"a": "b"}}},
    "decode": SCALED | {"gpu": True, "tensorParallelSize": 16, "hosts": 2, "securityContext": RDMA},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "apps"}}}]},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}
OWN = {
    "secrets": {"existingSecret": "mine"},
    "modelVolume": {"source": {"hostPath": {"path": "/data"}}},
    "kvDiskCache": {"sizeGib": 0.5, "source": {"persistentVolumeClaim": {"claimName": "kv"}}},
    "prefill": {"replicas": 0},
    "decode": {"kvOffloadingGib": 1.5},
    "networkPolicy": {"enabled": False},
}


def render(values, *options, release="llm", chart=CHART):
    command = [tool("helm"), "template", release, chart, IMAGE, "--values=-", *options]
    return list(filter(None, yaml.safe_load_all(output_of(*command, input=json.dumps(values)))))


def of_kind(objects, kind):
    return [found for found in objects if found["kind"] == kind]


def pods(objects):
    """One replica of each workload: its name, its place in its group, and its template."""
    for found in of_kind(objects, "Deployment"):
        yield found["metadata"]["name"], 0, found["spec"]["template"]
    for found in of_kind(objects, "LeaderWorkerSet"):
        group = found["spec"]["leaderWorkerTemplate"]
        for index in range(group["size"]):
            yield (
                found["metadata"]["name"],
                index,
                group[f"{'worker' if index else 'leader'}Template"],
            )


def as_kubelet(container, objects, address, index, leader):
    """The container's command and environment, with every $(NAME) filled in."""
    secret = {
        k: b64decode(v).decode() for s in of_kind(objects, "Secret") for k, v in s["data"].items()
    }
    index_label = "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"
    fields = {"status.podIP": address, index_label: str(index)}
    known = {"LWS_LEADER_ADDRESS": leader}

    def fill(text):
        return re.sub(r"\$\((\w+)\)", lambda match: known[match[1]], text)

    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        if "fieldRef" in source:
            known[variable["name"]] = fields[source["fieldRef"]["fieldPath"]]
        elif not source:
            known[variable["name"]] = fill(variable["value"])
        elif source["secretKeyRef"]["key"] in secret or not source["secretKeyRef"]["optional"]:
            known[variable["name"]] = secret[source["secretKeyRef"]["key"]]
    return list(map(fill, container.get("command") or ["kvrelay", *container["args"]])), known


def passes(probe, network, name):
    (kind,) = {"grpc", "httpGet", "tcpSocket"} & set(probe)
    address = network.publish(name, probe[kind]["port"])
    if kind == "httpGet":
        return httpx.get(f"http://{address}{probe[kind]['path']}", timeout=30).is_success
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=probe[kind].get("service", ""))
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
    return answer.status == answer.SERVING


@pytest.mark.parametrize("values", [{}, LARGE, OWN], ids=["default", "large", "own"])
def test_helm_and_kubernetes_accept_the_chart(values):
    lint = [tool("helm"), "lint", "--strict", CHART, IMAGE, "--values=-"]
    output_of(*lint, input=json.dumps(values))
    objects = render(values, release="a" * 53)
    # Kubernetes has no schema for the other two kinds, but it has one for their pods.
    plain = [o for o in objects if o["kind"] not in ("LeaderWorkerSet", "ServiceMonitor")]
    for name, index, template in pods(objects):
        assert len(name) <= 48 and bool(index) != (
            "livenessProbe" in template["spec"]["containers"][0]
        )
        plain.append({"apiVersion": "v1", "kind": "Pod", **template})
    for found in plain:
        kubernetes_validate.validate(found, "1.34", strict=True)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("image.repository=", "Set image.repository"),
        ("decode.hosts=2", "must divide decode.tensorParallelSize"),
        ("decode.replica=2", "replica"),
        ("kvDiskCache.hostPath=/kv", "Set kvDiskCache.sizeGib"),
        ("kvDiskCache.sizeGib=1,kvDiskCache.hostPath=/kv,kvDiskCache.source.a=b", "Give either"),
        ("redis.enabled=false", "secrets.redisUrl"),
        ("secrets.existingSecret=mine,secrets.apiKey=k", "belong in that Secret"),
    ],
)
def test_a_wrong_value_is_named(setting, message):
    command = [tool("helm"), "template", CHART, IMAGE, f"--set={setting}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr


def test_only_workers_reach_the_ucx_ports_and_only_the_cluster_reaches_redis():
    objects = render({})
    labels = {name: template["metadata"]["labels"] for name, _, template in pods(objects)}
    labels = {name.rpartition("-")[2]: found for name, found in labels.items()}
    labels["other"] = labels["prefill"] | {"app.kubernetes.io/instance": "other"}

    def selects(peer, role):
        selector = peer["podSelector"]
        own = labels[role]
        listed = all(own[rule["key"]] in rule["values"] for rule in selector["matchExpressions"])
        return listed and selector["matchLabels"].items() <= own.items()

    def reach(target, port):
        (policy,) = [
            p["spec"] for p in of_kind(objects, "NetworkPolicy") if selects(p["spec"], target)
        ]
        rules = [r for r in policy["ingress"] if "ports" not in r or {"port": port} in r["ports"]]
        return {
            role
            for role in labels
            for rule in rules
            if "from" not in rule or any(selects(peer, role) for peer in rule["from"])
        }

    for worker in ("prefill", "decode"):
        assert reach(worker, 41234) == {"prefill", "decode"}
        assert reach(worker, 50051) == {"prefill", "decode", "router"}
    assert reach("redis", 6379) == {"prefill", "decode", "router", "gateway"}
    assert reach("gateway", 8000) == reach("router", 50051) == set(labels)


def test_a_large_deployment_gets_its_gpus_and_valid_flags():
    objects = render(LARGE)
    seen = []
    for _, index, template in pods(objects):
        (container,) = template["spec"]["containers"]
        command, environment = as_kubelet(container, objects, "10.0.0.1", index, "leader")
        args = flags.parse([*command[1:], f"--redis-url={environment['KVRELAY_REDIS_URL']}"])
        assert args.shutdown_timeout + 5 < template["spec"]["terminationGracePeriodSeconds"]
        if gpus := container["resources"].get("limits", {}).get("nvidia.com/gpu"):
            assert (args.device, args.max_model_len) == ("cuda", 32768)
            seen.append(
                (args.command, gpus, args.tensor_parallel_size, args.nnodes, args.node_rank)
            )
    assert seen == [("prefill", 4, 4, 1, 0), ("decode", 8, 16, 2, 0), ("decode", 8, 16, 2, 1)]


def test_a_containers_security_context_can_be_changed_and_the_rest_stays():
    values = {"decode": {"securityContext": RDMA | {"readOnlyRootFilesystem": False}}}
    contexts = {
        name.rpartition("-")[2]: template["spec"]["containers"][0]["securityContext"]
        for name, _, template in pods(render(values))
    }
    confined = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True}
    assert contexts["prefill"] == confined | {"capabilities": {"drop": ["ALL"]}}
    assert contexts["decode"] == confined | RDMA | {
        "readOnlyRootFilesystem": False,
        "capabilities": {"add": ["IPC_LOCK"], "drop": ["ALL"]},
    }


def test_every_role_surges_unless_told_otherwise_and_has_a_disruption_budget():
    def rollouts(objects):
        groups = of_kind(objects, "LeaderWorkerSet")
        return [d["spec"]["strategy"]["rollingUpdate"] for d in of_kind(objects, "Deployment")] + [
            group["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"] for group in groups
        ]

    new_first = {"maxSurge": 1, "maxUnavailable": 0}
    old_first = {"maxSurge": 0, "maxUnavailable": 1}
    objects = render(LARGE)
    assert rollouts(objects) == [new_first] * 4
    no_spare = render(LARGE, "--set=prefill.surge=false,decode.surge=false")
    assert rollouts(no_spare) == [new_first, new_first, old_first, old_first]

    budgets = [budget["spec"] for budget in of_kind(objects, "PodDisruptionBudget")]
    for _, index, template in pods(objects):
        labels = template["metadata"]["labels"]
        (budget,) = [b for b in budgets if b["selector"]["matchLabels"].items() <= labels.items()]
        assert budget["maxUnavailable"] == 1
        (container,) = template["spec"]["containers"]
        if container["name"] in ("prefill", "decode") and not index:
            for kind in ("startupProbe", "readinessProbe"):
                assert container[kind]["grpc"]["service"] == "loaded"


def test_two_routers_prefer_different_nodes_unless_told_otherwise():
    def routers(values):
        deployments = of_kind(render(values), "Deployment")
        (found,) = [each for each in deployments if each["metadata"]["name"].endswith("router")]
        return found["spec"]

    spec = routers({})
    assert spec["replicas"] == 2
    (spread,) = spec["template"]["spec"]["topologySpreadConstraints"]
    assert spread["labelSelector"] == spec["selector"]
    assert spread["topologyKey"] == "kubernetes.io/hostname"
    assert spread["whenUnsatisfiable"] == "ScheduleAnyway"  # A cluster may have only one node.

    own = [spread | {"topologyKey": "topology.kubernetes.io/zone"}]
    spec = routers({"router": {"pod": {"topologySpreadConstraints": own}}})
    assert spec["template"]["spec"]["topologySpreadConstraints"] == own


def options_by_role(values):
    objects = render(values)
    options = {}
    for _, index, template in pods(objects):
        (container,) = template["spec"]["containers"]
        if container["name"] != "redis":
            command, _ = as_kubelet(container, objects, "10.0.0.1", index, "leader")
            options[container["name"]] = flags.parse([*command[1:], "--redis-url=redis://redis"])
    return options


@pytest.mark.parametrize(
    ("values", "gateway_s", "others_s"), [({}, 600, 60), ({"drainSeconds": 900}, 900, 900)]
)
def test_a_gateway_may_drain_for_longest(values, gateway_s, others_s):
    timeouts = {role: each.shutdown_timeout for role, each in options_by_role(values).items()}
    assert timeouts.pop("gateway") == gateway_s
    assert set(timeouts.values()) == {others_s}


def test_responses_are_stored_only_if_that_is_asked_for():
    assert not options_by_role({})["gateway"].response_store_ttl
    gateway = options_by_role({"responseStore": {"ttlSeconds": 2_592_000}})["gateway"]
    assert (gateway.response_store_ttl, gateway.response_store_mib) == (2_592_000, 200)


def test_the_tiers_are_off_unless_they_are_given_a_size():
    worker = options_by_role({})["decode"]
    assert (worker.host_tier_bytes, worker.disk_tier_bytes) == (0, 0)
    worker = options_by_role({key: OWN[key] for key in ("kvDiskCache", "decode")})["decode"]
    assert (worker.host_tier_bytes, worker.disk_tier_bytes) == (1536 << 20, 512 << 20)


def test_a_pods_share_of_the_host_tier_is_added_to_its_memory():
    memory = {"requests": {"memory": "1.5Gi"}, "limits": {"memory": 2 << 30}}
    decode = {"kvOffloadingGib": 8, "tensorParallelSize": 2, "hosts": 2, "resources": memory}
    found = [
        {bound: amounts["memory"] for bound, amounts in container["resources"].items()}
        for _, _, template in pods(render({"decode": decode, "prefill": {"kvOffloadingGib": 1}}))
        for container in template["spec"]["containers"]
        if container["name"] in ("prefill", "decode")
    ]
    assert found == [{"requests": "4096Mi"}, *[{"requests": "5632Mi", "limits": "6144Mi"}] * 2]


def test_a_nodes_disk_cache_is_given_to_the_user_that_each_worker_runs_as():
    own_step = {"name": "mine", "image": "busybox"}
    values = LARGE | {"prefill": {"pod": {"initContainers": [own_step]}}}
    workers = options_by_role(values)
    for name, _, template in pods(render(values)):
        role = name.rpartition("-")[2]
        spec = template["spec"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        if role not in ("prefill", "decode"):
            assert "kv-cache" not in volumes and "initContainers" not in spec
            continue
        assert volumes["kv-cache"]["hostPath"]["path"] == "/mnt/nvme/kvrelay"
        (container,) = spec["containers"]
        *others, preparation = spec["initContainers"]
        assert others == ([own_step] if role == "prefill" else [])
        (mount,) = preparation["volumeMounts"]
        assert mount in container["volumeMounts"]
        folder = workers[role].kv_disk_cache
        assert folder.startswith(mount["mountPath"] + "/")
        user = (spec["securityContext"] | container["securityContext"])["runAsUser"]
        assert f"chown {user} {folder}" in preparation["command"][-1]


def test_an_upgrade_keeps_the_secrets_that_were_made_up(tmp_path, monkeypatch):
    """Against a stand-in for the API server, which knows no kind of object but the Secret."""
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    chart = shutil.copytree(CHART, tmp_path / "chart")
    for template in chart.glob("templates/*.yaml"):
        if template.name != "secret.yaml":
            template.unlink()
    (installed,) = of_kind(render({}), "Secret")
    secrets = {"name": "secrets", "kind": "Secret", "namespaced": True, "verbs": ["get"]}
    answers = {
        "/version": {"major": "1", "minor": "34", "gitVersion": "v1.34.0"},
        "/api": {"kind": "APIVersions", "versions": ["v1"]},
        "/apis": {"kind": "APIGroupList", "groups": []},
        "/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [secrets]},
        "/api/v1/namespaces/default/secrets/llm-kvrelay": installed,
    }

    class ApiServer(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.get(self.path.partition("?")[0])
            self.send_response(200 if answer else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer or {}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), ApiServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "kubeconfig").touch(0o600)
        cluster = [f"--kube-apiserver=http://127.0.0.1:{server.server_port}", "--dry-run=server"]
        cluster += [f"--kubeconfig={tmp_path}/kubeconfig", "--disable-openapi-validation"]
        (upgraded,) = render({}, *cluster, "--is-upgrade", chart=chart)
        server.shutdown()
    assert upgraded["data"] == installed["data"]
    (fresh,) = of_kind(render({}), "Secret")
    assert sorted(fresh["data"]) == ["api-key", "cluster-token", "redis-password"]
    assert all(fresh["data"].values())
    assert not set(fresh["data"].values()) & set(installed["data"].values())


def test_no_request_fails_while_routers_and_workers_crash_or_are_replaced(tiny, tmp_path):
    """As the Deployments would: each new pod starts, and the old one stops once that is ready."""
    values = {"model": str(tiny("llama")), "workerArgs": ["--kv-cache-tokens=2048"]}
    objects = render(values | {"drainSeconds": 1})
    containers = {
        name.rpartition("-")[2]: template["spec"]["containers"][0]
        for name, _, template in pods(objects)
    }
    key = b64decode(of_kind(objects, "Secret")[0]["data"]["api-key"]).decode()
    hold = Hold(tmp_path)
    finished = threading.Event()
    processes = {}
    with Network(tmp_path) as network, ThreadPoolExecutor() as pool:

        def start(role, name):
            network.add(name)
            address = network.addresses[name]
            command, environment = as_kubelet(containers[role], objects, address, 0, "")
            if name == "decode":
                command[:1] = hold.program
            processes[name] = network.start(name, command, environment)
            return processes[name]

        def start_until_ready(role, name):
            assert start(role, name).address
            eventually(lambda: passes(containers[role]["readinessProbe"], network, name))

        def drain(name):
            network.terminate(name)
            assert processes[name].popen.wait(100) == 0

        def carrier(*routers):
            infos = {name: router_info(network.publish(name, 50051), key) for name in routers}
            (name,) = [name for name in routers if infos[name].requests.open]
            return name

        def keep_asking():
            body = {"prompt": list(range(100)), "max_tokens": 20, "ignore_eos": True}
            replies = []
            while not finished.wait(0.02):
                replies.append(front.http.post("/v1/completions", json=body))
            return replies

        start("redis", "llm-kvrelay-redis").expect("Ready to accept")
        first_pods = [start(role, role) for role in ("prefill", "decode", "router", "gateway")]
        assert all(process.address for process in first_pods)
        address = network.publish("gateway", 8000)
        front = network.enter_context(Front(address, f"http://{address}", key))
        eventually(lambda: front.http.get("/ready").is_success)
        start_until_ready("router", "router-2")

        # A router crashes under a stream, and then the other's drain ends under a stream.
        routers = {"router", "router-2"}
        with held_http_stream(front, hold):
            crashed = carrier(*routers)
            network.kill(crashed)
        start_until_ready("router", "router-3")
        with held_http_stream(front, hold):
            (survivor,) = routers - {crashed}
            assert carrier(survivor, "router-3") == survivor
            drain(survivor)
        front.settle()

        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for role in ("router", "prefill", "decode"):
                start_until_ready(role, f"{role}-new")
            for name in ("router-3", "prefill", "decode"):
                drain(name)
            eventually(lambda: sum(w["prompt_tokens_computed"] for w in front.ready(None)))
        finally:
            finished.set()
        replies = [reply for client in clients for reply in client.result()]
    assert len(replies) > 3
    assert [reply.text for reply in replies if not reply.is_success] == []


def test_the_charts_pods_serve_pass_their_probes_and_drain(tiny, tmp_path):
    objects = render(
        {
            "model": str(tiny("llama")),
            "workerArgs": ["--kv-cache-tokens=2048"],
            "drainSeconds": 200,
            "gateway": SCALED,
            "prefill": SCALED,
            "decode": SCALED | {"tensorParallelSize": 2, "hosts": 2},
        }
    )
    gateway, router, decode = (f"llm-kvrelay-{role}" for role in ("gateway", "router", "decode"))
    containers = {}
    processes = {}
    with Network(tmp_path) as network:
        for group, index, template in sorted(pods(objects), key=lambda pod: "redis" not in pod[0]):
            network.add(name := f"{group}-{index}" if index else group)
            (containers[name],) = template["spec"]["containers"]
            how = as_kubelet(containers[name], objects, network.addresses[name], index, group)
            launch = forked_with_torch if group == decode else forked
            processes[name] = network.start(name, *how, launch)
        serving = [name for name in containers if "startupProbe" in containers[name]]
        assert len(serving) == 4 and all(processes[name].address for name in serving)
        key = b64decode(of_kind(objects, "Secret")[0]["data"]["api-key"]).decode()
        url = f"http://{network.publish(gateway, 8000)}"
        front = network.enter_context(Front(network.publish(router, 50051), url, key))
        eventually(lambda: len(front.ready(None)) == 2)
        for name in serving:
            for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
                assert passes(containers[name][kind], network, name), (name, kind)

        scrape = Scrape.of(front)
        services = of_kind(objects, "Service")
        scalers = of_kind(objects, "HorizontalPodAutoscaler")
        assert len(scalers) == 3
        for scaler in scalers:
            metric = scaler["spec"]["metrics"][0]["external"]["metric"]
            labels = metric["selector"]["matchLabels"]
            assert labels.pop("service") in [service["metadata"]["name"] for service in services]
            assert scrape.series(metric["name"].removeprefix("kvrelay_"), **labels)

        pieces = front.stream(**sampled(1, max_tokens=60))
        next(pieces)
        network.terminate(decode)
        assert list(pieces)[-1].usage.completion_tokens == 60
        assert front.worker("prefill")["transfer"]["bytes_sent"] > 0
        assert [processes[name].popen.wait(60) for name in processes if decode in name] == [0, 0]
        for name in (gateway, router):  # which wait for a worker, and are not to be restarted
            assert not passes(containers[name]["readinessProbe"], network, name)
            assert passes(containers[name]["livenessProbe"], network, name)

"""The cluster that is broken: workers, routers, a gateway and Redis."""

import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import psutil

from benchmarks.chaos import questions
from kvrelay.client import Client
from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc, metrics_pb2, metrics_pb2_grpc
from support import namespaces, saboteur
from support.front import Front
from support.metrics import Scrape
from support.processes import Process, Services, free_port

ROLES = ("prefill", "decode")
WORKERS_PER_ROLE = 3
ROUTERS = 4
POOL_SIZES = (960, 2048, 4096)  # The smallest holds every request, but not the model's context.
# A router is lost every few seconds, so a request that is delayed needs more than the defaults.
MAX_RESUMES = 30
RESUME_TIMEOUT_S = 300
HANG_FLAG = "--hang-timeout=3"
SHORT_DRAIN_S = 0.3
LONG_DRAIN_S = 3.0  # This is time enough for a decode worker to give its streams away.
# Each tier holds a few times what the one above it does, and less than the clients send.
HOST_TIER_BYTES = 3 << 20
DISK_LIMIT_BYTES = 16 << 20
AUDIT_FRACTION = 0.2
_GIB = 1 << 30
ROUTER_COUNTERS = ("resumes", "migrations", "prefill_retries")


@dataclass
class Service:
    """A service that keeps its address through restarts."""

    host: str
    port: int
    restarter: Process = field(init=False)  # the parent that starts it again whenever it ends

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def process(self) -> psutil.Process:
        """Returns the present process. Between restarts it raises NoSuchProcess."""
        children = psutil.Process(self.restarter.popen.pid).children()
        if not children:
            raise psutil.NoSuchProcess(self.restarter.popen.pid)
        return children[0]


@dataclass
class Worker(Service):
    role: str
    command_prefix: list[str]  # It enters the worker's network namespace, if it has one.
    disk_cache: Path
    release: int = 1  # This shows in the served name, and in the length of an empty chat's prompt.
    pool_tokens: int = max(POOL_SIZES)
    drain_s: float = LONG_DRAIN_S


class Cluster(Services):
    """Three workers of each role, four routers, Redis, and a gateway that finds them there.

    The first router, and the first worker of a role, are only ever paused, so that a leak in them
    would show. The last worker of a role is on the far side of a link that can be cut, if there is
    one. Every worker has a host tier, and shares its disk cache with one of the other role.
    """

    def __init__(self, model: Path, disk_folder: Path, far_side: namespaces.FarSide | None) -> None:
        self.model = model
        self.disk_folder = disk_folder
        self.far_side = far_side
        self.near_host = namespaces.NEAR if far_side else "127.0.0.1"
        device = namespaces.DEVICE if far_side else "lo"
        env = {"UCX_NET_DEVICES": device, "KVRELAY_CLUSTER_TOKEN": "chaos"}
        super().__init__(env, self.near_host)
        self.by_role = {
            role: [self._new_worker(role, index) for index in range(WORKERS_PER_ROLE)]
            for role in ROLES
        }
        self.workers = [*self.by_role["prefill"], *self.by_role["decode"]]
        self.routers = [Service("127.0.0.1", free_port()) for _ in range(ROUTERS)]
        self._counts_by_router_id: dict[str, dict[str, int]] = {}
        # This is keyed by the id of a worker or a router, and the name of a count.
        self._tier_counts: dict[tuple[str, str], int] = {}
        self._tier_counts_lock = threading.Lock()
        self.restarters: list[Process] = []  # including those that have been replaced

    def _new_worker(self, role: str, index: int) -> Worker:
        disk_cache = self.disk_folder / str(index)
        if self.far_side and index == WORKERS_PER_ROLE - 1:
            prefix = [*self.far_side.enter, "env", "UCX_TLS=tcp"]
            return Worker(namespaces.FAR, free_port(), role, prefix, disk_cache)
        return Worker(self.near_host, free_port(), role, command_prefix=[], disk_cache=disk_cache)

    def start_with_one_router(self) -> None:
        """The first router is alone at first, so that it has met every kind of load once."""
        for worker in self.workers:
            self.start_worker(worker)
        assert all(worker.restarter.address for worker in self.workers)  # This waits for each.
        self._start_router(self.routers[0])
        limits = [f"--max-resumes={MAX_RESUMES}", f"--resume-timeout={RESUME_TIMEOUT_S}"]
        self.gateway = self.start("gateway", "--port=0", *limits)
        url = f"http://{self.gateway.address}"
        self.front = self.enter_context(Front(self.routers[0].address, url))

    def start_other_routers(self) -> None:
        for router in self.routers[1:]:
            self._start_router(router)
        self.front.client.close()
        addresses = [router.address for router in self.routers]
        self.front.client = Client(
            addresses, max_resumes=MAX_RESUMES, resume_timeout_s=RESUME_TIMEOUT_S
        )

    def _start_router(self, router: Service) -> None:
        flags = [
            f"--grpc-port={router.port}",
            HANG_FLAG,
            f"--shutdown-timeout={SHORT_DRAIN_S}",
            f"--audit-fraction={AUDIT_FRACTION}",
        ]
        router.restarter = self.start("router", *flags, program=saboteur.SABOTEUR)
        self.restarters.append(router.restarter)
        assert router.restarter.address  # This waits until it is ready.

    def start_worker(self, worker: Worker) -> None:
        flags = [
            f"--host={worker.host}",
            f"--grpc-port={worker.port}",
            HANG_FLAG,
            f"--shutdown-timeout={worker.drain_s}",
            f"--kv-cache-tokens={worker.pool_tokens}",
            f"--kv-offloading-size={HOST_TIER_BYTES / _GIB}",
            f"--kv-disk-cache={worker.disk_cache}",
            f"--kv-disk-cache-size={DISK_LIMIT_BYTES / _GIB}",
            "--max-num-batched-tokens=32",
            *questions.text_flags(worker.release),
            *("--served-model-name", f"release-{worker.release}", questions.MODEL_NAME),
        ]
        program = [*worker.command_prefix, *saboteur.SABOTEUR]
        worker.restarter = self.start(worker.role, self.model, *flags, program=program)
        self.restarters.append(worker.restarter)

    def gateways_routers(self) -> list[Service]:
        """Returns the routers that the gateway is connected to. That is one, but during a move."""
        connections = psutil.Process(self.gateway.popen.pid).net_connections()
        ports = {each.raddr.port for each in connections if each.status == psutil.CONN_ESTABLISHED}
        return [router for router in self.routers if router.port in ports]

    def running_by_pid(self) -> dict[int, int]:
        """Returns how many requests each worker runs, or nothing if the first router is frozen."""
        info = _cluster_info(self.routers[0], timeout_s=1)
        return {worker.pid: worker.running for worker in info.workers}

    def save_counts(self, router: Service) -> None:
        """Reads a router's counters, which would otherwise end with its process."""
        with grpc.insecure_channel(router.address) as channel, suppress(grpc.RpcError):
            stub = metrics_pb2_grpc.MetricsStub(channel)
            reply = stub.Scrape(metrics_pb2.ScrapeRequest(), timeout=5)
            scrape = Scrape(reply.text)
            self._counts_by_router_id[reply.router_id] = {
                name: int(scrape.total(f"{name}_total")) for name in ROUTER_COUNTERS
            }
        self.save_tier_counts(router, timeout_s=5)

    def save_tier_counts(self, router: Service, timeout_s: float) -> None:
        """Reads a router's audits and handovers, and what it knows of the workers' tiers."""
        try:
            router_id = str(router.process().pid)
        except psutil.NoSuchProcess:
            return
        info = _cluster_info(router, timeout_s)
        counts = {
            (router_id, "audits matched"): info.audits.matched,
            (router_id, "audits mismatched"): info.audits.mismatched,
            (router_id, "audits skipped"): info.audits.skipped,
            (router_id, "handovers"): info.requests.handovers,
        }
        for worker in info.workers:
            for name, tier in worker.tiers.items():
                counts[worker.id, f"{name} hits"] = tier.hits
                counts[worker.id, f"{name} failures"] = tier.failures
        with self._tier_counts_lock:
            # A router that has been frozen has old figures of the workers.
            for key, count in counts.items():
                self._tier_counts[key] = max(count, self._tier_counts.get(key, 0))

    def counts(self) -> Counter[str]:
        """Returns the sums over all routers and workers that there have been."""
        for router in self.routers:
            self.save_counts(router)
        sums: Counter[str] = Counter()
        for counts in self._counts_by_router_id.values():
            sums.update(counts)
        with self._tier_counts_lock:
            for (_, name), count in self._tier_counts.items():
                sums[name] += count
        return sums

    def memory_mb(self) -> dict[str, float]:
        """Returns the private memory of the processes that live through the whole run."""
        processes = {role: workers[0].process() for role, workers in self.by_role.items()}
        processes["router"] = self.routers[0].process()
        processes["gateway"] = psutil.Process(self.gateway.popen.pid)
        sizes = {name: process.memory_info() for name, process in processes.items()}
        return {name: round((size.rss - size.shared) / 1e6, 1) for name, size in sizes.items()}

    def logs(self) -> str:
        return "".join(process.output for process in (*self.restarters, self.gateway))


def _cluster_info(router: Service, timeout_s: float) -> inference_pb2.ClusterInfo:
    """Returns an empty message if the router does not answer."""
    with grpc.insecure_channel(router.address) as channel, suppress(grpc.RpcError):
        get_info = inference_pb2_grpc.InferenceStub(channel).GetClusterInfo
        return get_info(inference_pb2.GetClusterInfoRequest(), timeout=timeout_s)
    return inference_pb2.ClusterInfo()

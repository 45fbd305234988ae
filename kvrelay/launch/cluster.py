"""The services of `kvrelay serve`: the config that each one gets, and the order of their start."""

import secrets
from collections import Counter
from pathlib import Path

from kvrelay.config.commands import (
    DecodeConfig,
    GatewayConfig,
    PrefillConfig,
    RouterConfig,
    ServeConfig,
    WorkerConfig,
)
from kvrelay.config.listen import LOOPBACK
from kvrelay.directory import schema
from kvrelay.launch.allocation import (
    Allocation,
    allocate_here,
    allocate_on_ray,
    prefill_cores,
    share_a_core,
)
from kvrelay.launch.checks import CheckedModel
from kvrelay.launch.display import Display, ready_summary
from kvrelay.launch.gateways import start_gateways
from kvrelay.launch.held_socket import HeldSocket
from kvrelay.launch.private_redis import start_redis
from kvrelay.launch.ray.cluster import RayCluster
from kvrelay.launch.spawn import service_command
from kvrelay.launch.supervisor import Child, Supervisor
from kvrelay.services.runtime.network import is_wildcard, join_address

_CLUSTER_TOKEN_BYTES = 32
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": LOOPBACK, "::": "::1"}


class Cluster:
    """Redis, the workers, a router and the gateways, as children of one supervisor."""

    def __init__(
        self,
        config: ServeConfig,
        checked: CheckedModel,
        supervisor: Supervisor,
        display: Display,
        ray: RayCluster | None,
    ) -> None:
        cluster_token = config.cluster_token or secrets.token_urlsafe(_CLUSTER_TOKEN_BYTES)
        self._config = config.with_changes(cluster_token=cluster_token)
        self._checked = checked
        self._supervisor = supervisor
        self._display = display
        self._ray = ray
        self._reachable_host = _LOOPBACK_OF_WILDCARD.get(config.host, config.host)

        # A certificate seldom names the loopback address, so with TLS the gateways reach the router
        # through a Unix socket.
        needs_router_socket = config.ssl_certfile and not config.router_socket
        self._router_socket = HeldSocket("router.sock") if needs_router_socket else None

        # `start` sets these.
        self._allocations: list[Allocation]
        self._redis_url: str | None
        self._workers: list[Child]
        self._router: Child
        self._gateways: list[Child]

    def start(self) -> None:
        """Starts each part once the one behind it is ready, so that any answer means all is up."""
        if self._ray:
            self._allocations = allocate_on_ray(self._checked, self._ray)
        else:
            borrow_cores = self._config.borrow_cores
            self._allocations = allocate_here(self._checked, borrow_cores=borrow_cores)
        # On decode's cores, the other services would make the gaps between tokens uneven.
        front_cores = prefill_cores(self._checked, self._allocations)

        self._redis_url = self._config.redis_url or self._start_redis(front_cores)
        self._workers = self._start_workers()
        self._router = self._start_router(front_cores)
        self._gateways = start_gateways(self._supervisor, self._gateway_config(), front_cores)
        self._supervisor.wait_until_ready(self._gateways)

    def drain(self) -> None:
        """Lets open requests finish. Workers then have nothing left to do but to write pages."""
        stages = [self._gateways, [self._router]]
        if self._config.kv_disk_cache is not None:
            stages.append(self._workers)
        self._supervisor.drain(stages, self._config.shutdown_timeout)

    def summary(self, log_folder: Path) -> str:
        """Returns what to print once the cluster is ready."""
        config = self._config
        scheme = "https" if config.ssl_certfile else "http"
        url = f"{scheme}://{join_address(self._reachable_host, self._gateways[0].port)}"
        exposure = ""
        if is_wildcard(config.host):
            keyless = "" if config.api_key else ", with no key"
            exposure = f" (and on every interface{keyless})"
        workers = [
            f"{worker.name} {allocation.description}"
            for worker, allocation in zip(self._workers, self._allocations, strict=True)
        ]
        facts = {
            "OpenAI": f"{url}/v1{exposure}",
            "gRPC": f"{self._router.address}{exposure}",
            "Page": f"{url}/",
            "Workers": ", ".join(workers),
            **self._checked.facts,
            "Redis": schema.without_password(self._redis_url) if self._redis_url else "none",
            "Logs": str(log_folder),
        }
        return ready_summary(
            self._checked.name,
            facts,
            url,
            has_chat_template=self._checked.has_chat_template,
            needs_key=bool(config.api_key),
        )

    def _start_redis(self, cores: list[int]) -> str | None:
        url = start_redis(self._supervisor, self._ray.address if self._ray else None, cores)
        if not url:
            self._display.say(
                "No redis-server or valkey-server was found, so this runs without Redis. "
                "The router will rely on its own memory of where prompts went."
            )
        return url

    def _start_workers(self) -> list[Child]:
        roles = self._checked.plan.roles
        if share_a_core(self._allocations):
            self._display.say(
                f"There are fewer cores than the {len(roles)} workers need, so they share them."
            )
        self._display.say("Loading the model")

        workers = []
        started: Counter[str] = Counter()
        for role, allocation in zip(roles, self._allocations, strict=True):
            name = f"{role}-{started[role]}"
            workers.append(self._start_service(name, self._worker_config(role), allocation))
            started[role] += 1
        self._display.start_progress(workers)
        # The probe runs beside the workers' own imports, and names a broken library better.
        self._checked.slow_imports.require()
        self._supervisor.wait_until_ready(workers)
        self._display.stop_progress()

        for worker, role, allocation in zip(workers, roles, self._allocations, strict=True):
            _keep_port(worker, self._worker_config(role), allocation)
        return workers

    def _start_router(self, cores: list[int]) -> Child:
        config = self._config.extract(
            RouterConfig,
            redis_url=self._redis_url,
            advertise_host=self._reachable_host,
            worker=[worker.address for worker in self._workers],
        )
        if self._router_socket:
            config = config.with_changes(router_socket=str(self._router_socket.bind_path))
        allocation = Allocation(cores=cores)
        router = self._start_service("router", config, allocation, self._router_socket)
        self._supervisor.wait_until_ready([router])
        _keep_port(router, config, allocation)
        return router

    def _start_service(
        self,
        name: str,
        config: WorkerConfig | RouterConfig,
        allocation: Allocation,
        unix_socket: HeldSocket | None = None,
    ) -> Child:
        return self._supervisor.start(
            name,
            service_command(config, allocation.launcher),
            cores=allocation.cores,
            environment=config.secret_environment() | allocation.environment,
            unix_socket=unix_socket,
        )

    def _worker_config(self, role: str) -> WorkerConfig:
        settled = {
            **dict(self._checked.options_for(role)),
            **dict(self._checked.text),
            **dict(self._config.of_role(role)),
            "model": self._model_for_workers(),
            **self._tokenizer_for_workers(),
            "redis_url": self._redis_url,
            # The host and the ports that `serve` was given are the router's and the gateway's.
            "host": LOOPBACK,
            "grpc_port": 0,
        }
        if role == "prefill":
            return self._config.extract(PrefillConfig, **settled)
        colocated = not self._checked.transfers_kv
        return self._config.extract(DecodeConfig, **settled, colocated=colocated)

    def _model_for_workers(self) -> str:
        is_from_hub = not Path(self._config.model).expanduser().is_dir()
        if self._ray and is_from_hub:  # Other nodes fetch the model for themselves.
            return self._config.model
        return str(self._checked.folder.absolute())

    def _tokenizer_for_workers(self) -> dict[str, str | None]:
        tokenizer = self._checked.tokenizer
        if tokenizer.folder == self._checked.folder:
            return {"tokenizer": None, "tokenizer_revision": None}
        if self._ray and tokenizer.commit:
            return {"tokenizer": tokenizer.name, "tokenizer_revision": tokenizer.commit}
        return {"tokenizer": str(tokenizer.folder.absolute()), "tokenizer_revision": None}

    def _gateway_config(self) -> GatewayConfig:
        redis_url = self._redis_url if self._config.response_store_ttl else None
        config = self._config.extract(
            GatewayConfig, redis_url=redis_url, router=[self._router.address]
        )
        if self._router_socket:
            return config.with_changes(router_socket=str(self._router_socket.address))
        return config


def _keep_port(child: Child, config: WorkerConfig | RouterConfig, allocation: Allocation) -> None:
    """Makes a restart take the port that the child has now, which the other services know."""
    same_port = config.with_changes(grpc_port=child.port)
    child.command = service_command(same_port, allocation.launcher)

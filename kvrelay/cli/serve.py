"""`kvrelay serve`: checks what can be checked, then starts a whole cluster on this host."""

import argparse
import logging
import signal
import sys
from dataclasses import replace
from pathlib import Path

from kvrelay.cli import flags
from kvrelay.config.api import REDIS_URL_VARIABLE, ClusterSecurity, PublicSecurity
from kvrelay.config.engine import EngineOptions
from kvrelay.config.options import read, spell
from kvrelay.config.parallel import RankOptions
from kvrelay.directory import schema
from kvrelay.launch.allocation import (
    Allocation,
    allocate_here,
    allocate_on_ray,
    beside_prefill,
    share_a_core,
)
from kvrelay.launch.checks import Checked, check
from kvrelay.launch.child_logs import LogFolder
from kvrelay.launch.display import Display, summary
from kvrelay.launch.held_socket import HeldSocket, private_folder, temp_folder
from kvrelay.launch.private_redis import start_redis
from kvrelay.launch.ray.cluster import RayCluster
from kvrelay.launch.supervisor import Child, Supervisor
from kvrelay.services.runtime import security
from kvrelay.services.runtime.network import is_wildcard, join_address
from kvrelay.services.telemetry.tracing import open_tracer

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_HUNG_CHILD_MARGIN_S = 22.0  # routers give up on it first, and it may yet come back


def serve(args: argparse.Namespace) -> None:
    received: list[int] = []

    def on_signal(signum: int, _: object) -> None:
        received.append(signum)
        sys.exit(0)

    for signum in _STOP_SIGNALS:
        if not (signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN):  # nohup
            signal.signal(signum, on_signal)
    logging.getLogger("kvrelay").addHandler(logging.StreamHandler())
    logging.getLogger("kvrelay").setLevel(logging.INFO)
    display = Display()
    security.check(args)  # before anything slow
    temp_folder()
    open_tracer(args.otlp_traces_endpoint)  # or the router would fail after the model has loaded
    ray = RayCluster(args) if args.distributed_executor_backend == "ray" else None
    if ray and (notice := ray.fit(args.prefill_workers, args.decode_workers)):
        display.say(notice)
        args.prefill_workers = 0
    checked = check(args, display, ray.hardware() if ray else None)

    logs = LogFolder.make()
    supervisor = Supervisor(logs, display.on_event)
    asked_to_stop = False
    try:
        _launch(args, checked, supervisor, display, logs, ray)
        try:
            supervisor.keep_alive(patience_s=args.hang_timeout + _HUNG_CHILD_MARGIN_S)
        except SystemExit:
            if received == [signal.SIGTERM]:  # a second signal ends the wait
                supervisor.drain(("gateway", "router"), args.shutdown_timeout)
            raise
    except SystemExit:
        asked_to_stop = True
    finally:
        for signum in _STOP_SIGNALS:
            signal.signal(signum, signal.SIG_IGN)
        display.loaded()
        supervisor.stop()
    if asked_to_stop and not supervisor.restarts:  # after a failure the logs are needed
        logs.remove()


def _launch(
    args: argparse.Namespace,
    checked: Checked,
    supervisor: Supervisor,
    display: Display,
    logs: LogFolder,
    ray: RayCluster | None,
) -> None:
    if ray:
        places = allocate_on_ray(checked, ray)
    else:
        with private_folder() as folder:
            places = allocate_here(checked, folder, borrow_cores=args.borrow_cores)
    aside, host = beside_prefill(checked, places), ray.address if ray else None
    redis_url = args.redis_url or start_redis(supervisor, host, aside.cores)
    if not redis_url:
        display.say(
            "No redis-server or valkey-server was found, so this runs without Redis. "
            "The router will rely on its own memory of where prompts went."
        )
    router_socket = HeldSocket("router.sock")
    public = security.check(args).for_new_cluster(str(router_socket.folder))
    holds_router_socket = public.router_socket != args.router_socket
    cluster = read(args, ClusterSecurity).for_new_cluster()
    settled: dict[type, object] = {type(o): o for o in (checked.text, public, cluster)}

    def start(name: str, service: str, arguments: list[str], place: Allocation) -> Child:
        if service in checked.plan.sizes:
            settled[EngineOptions] = checked.options_for(service)
            settled[RankOptions] = checked.plan.setup.parallel.of_role(service)
        given, secrets = spell(*(settled.get(k) or read(args, k) for k in flags.OPTIONS[service]))
        environment = {**secrets, **place.environment}
        if redis_url:
            environment[REDIS_URL_VARIABLE] = redis_url
        command = [*place.launcher, service, *given, *arguments]
        socket = router_socket if service == "router" and holds_router_socket else None
        child = supervisor.start(name, command, place.cores, environment, socket)
        child.port_flag = "--port" if service == "gateway" else "--grpc-port"
        return child

    roles = checked.plan.roles
    if share_a_core(places):
        display.say(
            f"There are fewer cores than the {len(roles)} workers need, so they share them."
        )
    display.say("Loading the model")
    # Other nodes fetch a hub's model for themselves.
    source = (
        args.model
        if ray and not Path(args.model).expanduser().is_dir()
        else checked.folder.absolute()
    )
    arguments = [f"--model={source}", *["--colocated"] * checked.plan.colocated]
    workers = [
        start(f"{role}-{roles[:index].count(role)}", role, arguments, place)
        for index, (role, place) in enumerate(zip(roles, places, strict=True))
    ]
    display.loading(workers)
    checked.imports.require()  # beside the workers' own, and it names a culprit better
    supervisor.watch(until=lambda: all(worker.address for worker in workers))
    display.loaded()

    # Each part starts once the one behind it is ready, so the first answer means a whole cluster.
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
    arguments = [f"--host={args.host}", f"--grpc-port={args.grpc_port}"]
    arguments += [f"--advertise-host={reachable}"]
    arguments += [f"--worker={worker.address}" for worker in workers]
    router = start("router", "router", arguments, aside)
    supervisor.watch(until=lambda: router.address)
    if holds_router_socket:
        settled[PublicSecurity] = replace(public, router_socket=str(router_socket.address))
    arguments = [f"--host={args.host}", f"--port={args.port}", f"--router={router.address}"]
    gateway = start("gateway", "gateway", arguments, aside)
    supervisor.watch(until=lambda: gateway.address)

    scheme = "https://" if public.ssl_certfile else "http://"
    http = scheme + join_address(reachable, int(gateway.address.rpartition(":")[2]))
    keyless = "" if public.api_key else ", with no key"
    everywhere = f" (and on every interface{keyless})" if is_wildcard(args.host) else ""
    facts = {
        "OpenAI": f"{http}/v1{everywhere}",
        "gRPC": f"{router.address}{everywhere}",
        "Page": f"{http}/",
        "Workers": ", ".join(
            f"{worker.name} {place.description}"
            for worker, place in zip(workers, places, strict=True)
        ),
        **checked.facts,
        "Redis": schema.without_password(redis_url) if redis_url else "none",
        "Logs": str(logs.path),
    }
    chat, keyed = checked.has_chat_template, bool(public.api_key)
    print(summary(checked.name, facts, http, chat=chat, keyed=keyed), flush=True)

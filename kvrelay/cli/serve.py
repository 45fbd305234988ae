"""`kvrelay serve`: checks what can be checked, then starts a whole cluster on this host."""

import argparse
import asyncio
import logging
import shutil
import signal
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from kvrelay.cli import flags
from kvrelay.cli.display import Display, summary
from kvrelay.cli.host import find_redis_server, physical_cores, share_cores
from kvrelay.cli.supervisor import Child, Supervisor
from kvrelay.directory import schema
from kvrelay.errors import StartError
from kvrelay.kernels.choice import choose_kernels
from kvrelay.models.checkpoint import Checkpoint
from kvrelay.models.files import fetch_settings, fetch_weights
from kvrelay.models.registry import describe_model
from kvrelay.options import EngineOptions
from kvrelay.preflight.memory import GIB, MemoryPlan, plan_memory, usable_memory_bytes
from kvrelay.services.network import bind, is_wildcard, join_address
from kvrelay.text.assets import read_assets

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KVRELAY = [sys.executable, "-P", "-m", "kvrelay"]  # -P: never import from the working folder
_MAX_SOCKET_FOLDER_CHARS = 70  # a Unix socket's whole path must fit in 108 bytes


@dataclass(frozen=True)
class _Checked:
    folder: Path
    options: EngineOptions
    memory: MemoryPlan
    kernels: str
    has_chat_template: bool


def serve(args: argparse.Namespace) -> None:
    for signum in _STOP_SIGNALS:
        if not (signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN):  # nohup
            signal.signal(signum, lambda *_: sys.exit(0))
    logging.getLogger("kvrelay").addHandler(logging.StreamHandler())
    logging.getLogger("kvrelay").setLevel(logging.INFO)
    display = Display()
    checked = _check(args, display)

    short = len(tempfile.gettempdir()) <= _MAX_SOCKET_FOLDER_CHARS
    folder = Path(tempfile.mkdtemp(prefix="kvrelay-", dir=None if short else "/tmp"))
    supervisor = Supervisor(folder, display.on_event)
    asked_to_stop = False
    try:
        _launch(args, checked, supervisor, display, folder)
        supervisor.watch(until=lambda: False)
    except SystemExit:
        asked_to_stop = True
    finally:
        for signum in _STOP_SIGNALS:
            signal.signal(signum, signal.SIG_IGN)
        display.loaded()
        supervisor.stop()
    if asked_to_stop:  # after a failure the logs are needed
        shutil.rmtree(folder, ignore_errors=True)


def _check(args: argparse.Namespace, display: Display) -> _Checked:
    """The quickest checks come first, and all but the last come before the weights are fetched."""
    if args.port and args.port == args.grpc_port:
        raise StartError(f"--port and --grpc-port are both {args.port}. They must differ.")
    bind(args.host, args.port, "--port").close()
    bind(args.host, args.grpc_port, "--grpc-port").close()
    options = flags.engine_options(args)
    kernels = choose_kernels(options.kernels)
    if args.redis_url:
        asyncio.run(_probe_redis(args.redis_url))

    display.say(f"Checking {args.model}")
    model = describe_model(fetch_settings(args.model))
    assets = read_assets(model.folder, model.config.vocab_size)
    workers = args.prefill_workers + args.decode_workers
    memory = plan_memory(model, options, workers, usable_memory_bytes())
    fetch_weights(args.model, model.folder)
    Checkpoint(model)
    options = replace(
        options,
        kv_cache_tokens=memory.kv_cache_tokens,
        served_model_name=options.served_model_name or args.model,
    )
    return _Checked(model.folder, options, memory, kernels, bool(assets.chat_template))


async def _probe_redis(url: str) -> None:
    await (await schema.connect(url)).aclose()


def _launch(
    args: argparse.Namespace,
    checked: _Checked,
    supervisor: Supervisor,
    display: Display,
    folder: Path,
) -> None:
    redis_url = args.redis_url or _start_redis(supervisor, display, folder)
    redis = [f"--redis-url={redis_url}"] if redis_url else []

    roles = ["prefill"] * args.prefill_workers + ["decode"] * args.decode_workers
    shares = share_cores(physical_cores(), len(roles))
    if len({tuple(share) for share in shares}) < len(roles):
        display.say(f"There are fewer cores than the {len(roles)} workers, so they share them.")
    display.say("Loading the model")
    workers: list[Child] = []
    for index, (role, cores) in enumerate(zip(roles, shares, strict=True)):
        command = [*_KVRELAY, role, f"--model={checked.folder}", *redis]
        command += flags.engine_flags(checked.options)
        command += [] if args.prefill_workers else ["--colocated"]
        workers.append(supervisor.start(f"{role}-{roles[:index].count(role)}", command, cores))
    display.loading(workers)
    supervisor.watch(until=lambda: all(worker.address for worker in workers))
    display.loaded()

    # Each part starts once the one behind it is ready, so the first answer means a whole cluster.
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
    command = [*_KVRELAY, "router", f"--host={args.host}", f"--grpc-port={args.grpc_port}"]
    command += [f"--disaggregate={args.disaggregate}", f"--advertise-host={reachable}"]
    router = supervisor.start(
        "router", command + (redis or [f"--worker={worker.address}" for worker in workers])
    )
    supervisor.watch(until=lambda: router.address)
    command = [*_KVRELAY, "gateway", f"--host={args.host}", f"--port={args.port}"]
    gateway = supervisor.start("gateway", [*command, f"--router={router.address}"])
    supervisor.watch(until=lambda: gateway.address)

    http = "http://" + join_address(reachable, int(gateway.address.rpartition(":")[2]))
    everywhere = " (and on every interface, with no key)" if is_wildcard(args.host) else ""
    memory = checked.memory
    context = memory.context_tokens
    limited = ", limited by --kv-cache-tokens" if context < memory.max_model_len else ""
    facts = {
        "OpenAI": f"{http}/v1{everywhere}",
        "gRPC": f"{router.address}{everywhere}",
        "Workers": ", ".join(
            f"{worker.name} on CPU {_spell(cores)}"
            for worker, cores in zip(workers, shares, strict=True)
        ),
        "Kernels": f"{checked.kernels}, {checked.options.storage_dtype}",
        "KV cache": f"{memory.kv_cache_tokens:,} tokens a worker "
        f"({memory.kv_cache_bytes / GIB:.2f} GiB); context {context:,}{limited}",
        "Redis": schema.without_password(redis_url) if redis_url else "none",
        "Logs": str(folder),
    }
    name = checked.options.served_model_name or args.model
    print(summary(name, facts, http, chat=checked.has_chat_template), flush=True)


def _start_redis(supervisor: Supervisor, display: Display, folder: Path) -> str | None:
    server = find_redis_server()
    if server is None:
        display.say(
            "No redis-server or valkey-server was found, so this runs without Redis. "
            "The router will rely on its own memory of where prompts went."
        )
        return None
    socket = folder / "redis.sock"  # in a folder that only this user can enter
    settings = ["--port", "0", "--unixsocket", str(socket), "--dir", str(folder)]
    supervisor.start("redis", [server, *settings, "--save", "", "--hz", "2"])
    supervisor.watch(until=socket.exists, poll_s=0.01)
    return f"unix://{socket}"


def _spell(cpus: list[int]) -> str:
    if len(cpus) > 2 and max(cpus) - min(cpus) == len(cpus) - 1:
        return f"{min(cpus)}-{max(cpus)}"
    return "+".join(map(str, sorted(cpus)))

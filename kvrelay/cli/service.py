"""`kvrelay router`, `gateway`, `prefill` and `decode`: one service in this process."""

import argparse
from typing import NoReturn

from kvrelay.cli.flags import OPTIONS
from kvrelay.config import api, faults
from kvrelay.config.engine import EngineOptions
from kvrelay.config.listen import Listen
from kvrelay.config.options import read, spell
from kvrelay.config.telemetry import MonitorOptions
from kvrelay.launch.spawn import KVRELAY
from kvrelay.services.runtime import security
from kvrelay.services.runtime.lifecycle import Reporter, run_service
from kvrelay.services.telemetry import logs


def service(args: argparse.Namespace) -> None:
    logs.configure(args.command, args.log_format)
    security.configure(args)
    if args.command == "gateway":
        _gateway(args)
    start = _router if args.command == "router" else _worker
    run_service(lambda reporter: start(args, reporter))


def _gateway(args: argparse.Namespace) -> NoReturn:
    from kvrelay.services.gateway.copies import Copies
    from kvrelay.services.gateway.main import run_gateway

    options = read(args, api.GatewayOptions)
    copies = Copies(Listen(args.host, args.port), options.api_server_count)
    where = (args.host, copies, args.router, args.redis_url)
    grace_s = args.shutdown_timeout
    run_service(lambda reporter: run_gateway(reporter, *where, options, grace_s))


async def _router(args: argparse.Namespace, reporter: Reporter) -> None:
    from kvrelay.services.router.main import run_router

    listen = Listen(args.host, args.grpc_port, args.advertise_host)
    routing, requests = read(args, faults.RoutingOptions), read(args, api.RouterApiOptions)
    await run_router(
        reporter,
        listen,
        args.redis_url,
        args.worker,
        routing,
        requests,
        read(args, MonitorOptions),
        hang_timeout_s=args.hang_timeout,
        grace_s=args.shutdown_timeout,
    )


async def _worker(args: argparse.Namespace, reporter: Reporter) -> None:
    from kvrelay.launch.ranks import find_rank

    receives = args.command == "decode" and not args.colocated
    given, secrets = spell(*(read(args, kind) for kind in OPTIONS[args.command]))
    given += [f"--model={args.model}", f"--host={args.host}"]
    given += ["--colocated"] * (args.command == "decode" and args.colocated)
    rank_info = find_rank(args, reporter, [*KVRELAY, args.command, *given], secrets)

    from kvrelay.services.worker.main import run_worker

    await run_worker(
        reporter,
        args.command,
        args.model,
        read(args, EngineOptions),
        read(args, api.TextOptions),
        Listen(args.host, args.grpc_port, args.advertise_host),
        args.redis_url,
        rank_info,
        hang_timeout_s=args.hang_timeout,
        grace_s=args.shutdown_timeout,
        receiving=read(args, faults.WorkerOptions) if receives else None,
    )

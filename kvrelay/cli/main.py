"""The `kvrelay` command. Each subcommand imports only what it uses: torch alone takes seconds."""

import argparse
import os
import sys

from kvrelay.cli import flags
from kvrelay.errors import StartError
from kvrelay.options import Listen


def main() -> None:
    args = flags.parse()
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        if args.command == "serve":
            from kvrelay.cli.serve import serve

            serve(args)
        elif args.command == "bench":
            from kvrelay.bench.command import bench

            bench(args.url, args.model, args.workload, args.repeat, as_json=args.json)
        else:
            _run_service(args)
    except StartError as error:
        sys.exit(f"kvrelay: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run_service(args: argparse.Namespace) -> None:
    from kvrelay.services.lifecycle import Reporter, run_service

    async def service(reporter: Reporter) -> None:
        if args.command == "gateway":
            from kvrelay.services.gateway.main import run_gateway

            await run_gateway(reporter, Listen(args.host, args.port), args.router, args.redis_url)
            return
        listen = Listen(args.host, args.grpc_port, args.advertise_host)
        if args.command == "router":
            from kvrelay.services.router.main import run_router

            always = args.disaggregate == "always"
            await run_router(
                reporter, listen, args.redis_url, args.worker, always_disaggregate=always
            )
        else:
            from kvrelay.services.worker.main import run_worker

            await run_worker(
                reporter,
                args.command,
                args.model,
                flags.engine_options(args),
                listen,
                args.redis_url,
                colocated=args.command == "decode" and args.colocated,
            )

    run_service(args.command, service)

"""`kvrelay router`, `gateway`, `prefill` and `decode`: one service in this process.

Each function imports its own service, so that a router or a gateway never imports torch.
"""

from typing import NoReturn

from kvrelay.config.api import GatewayOptions, RouterApiOptions, TextOptions
from kvrelay.config.commands import GatewayConfig, RouterConfig, ServiceConfig, WorkerConfig
from kvrelay.config.engine import EngineOptions
from kvrelay.config.faults import FenceOptions, ResumeOptions, RoutingOptions
from kvrelay.config.telemetry import MonitorOptions
from kvrelay.services.runtime import security
from kvrelay.services.runtime.lifecycle import Reporter, run_service
from kvrelay.services.runtime.network import bind
from kvrelay.services.telemetry import logs


def gateway(config: GatewayConfig) -> None:
    from kvrelay.launch.gateways import supervise_gateways, take_inherited_listener

    _configure_process(config)
    inherited_listener = take_inherited_listener()
    if config.api_server_count > 1 and not inherited_listener:
        supervise_gateways(config)
        return
    listener = inherited_listener or bind(config.host, config.port, "--port")

    from kvrelay.services.gateway.main import run_gateway

    async def start(reporter: Reporter) -> None:
        await run_gateway(
            reporter,
            listener,
            config.extract(GatewayOptions),
            config.extract(ResumeOptions),
            host=config.host,
            routers=config.router,
            redis_url=config.redis_url,
            grace_s=config.shutdown_timeout,
        )

    run_service(start)


def router(config: RouterConfig) -> NoReturn:
    async def start(reporter: Reporter) -> None:
        from kvrelay.services.router.main import run_router

        await run_router(
            reporter,
            config.listen,
            config.redis_url,
            config.worker,
            config.extract(RoutingOptions),
            config.extract(RouterApiOptions),
            config.extract(MonitorOptions),
            hang_timeout_s=config.hang_timeout,
            grace_s=config.shutdown_timeout,
        )

    _configure_process(config)
    run_service(start)


def worker(config: WorkerConfig) -> NoReturn:
    async def start(reporter: Reporter) -> None:
        from kvrelay.launch.ranks import start_ranks

        # The other ranks start first, so that they import beside this one.
        rank_info = start_ranks(config, reporter)

        from kvrelay.services.worker.main import run_worker

        await run_worker(
            reporter,
            config.command,
            config.model,
            config.extract(EngineOptions),
            config.extract(TextOptions),
            config.listen,
            config.redis_url,
            rank_info,
            hang_timeout_s=config.hang_timeout,
            grace_s=config.shutdown_timeout,
            receiving=config.extract(FenceOptions) if config.transfers_kv else None,
        )

    _configure_process(config)
    run_service(start)


def _configure_process(config: ServiceConfig) -> None:
    logs.configure(config.command, config.log_format)
    security.configure(config)

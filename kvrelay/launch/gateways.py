"""Gateway processes on one port, among which the kernel shares out the connections.

The supervising process binds a socket for each gateway, and the gateway inherits it. So a port that
is taken is refused before any gateway starts, and the port stays ours while one is restarted.
"""

import os
import socket
from collections.abc import Collection
from contextlib import suppress

from kvrelay.config.commands import GatewayConfig
from kvrelay.launch.spawn import service_command
from kvrelay.launch.supervisor import LISTENER_FD_VARIABLE, Child, StopSignals, Supervisor
from kvrelay.services.runtime.network import BACKLOG, bind


def take_inherited_listener() -> socket.socket | None:
    """Returns the socket that a supervisor has bound for this gateway, if one started it."""
    fd = os.environ.pop(LISTENER_FD_VARIABLE, None)
    return socket.socket(fileno=int(fd)) if fd else None


def start_gateways(
    supervisor: Supervisor, config: GatewayConfig, cores: Collection[int] = ()
) -> list[Child]:
    """Starts --api-server-count gateways, and does not wait for them."""
    listeners = _bind_listeners(config)
    port = listeners[0].getsockname()[1]
    child_config = config.with_changes(port=port)
    gateways = []
    for index, listener in enumerate(listeners):
        gateway = supervisor.start(
            f"gateway-{index}" if len(listeners) > 1 else "gateway",
            service_command(child_config),
            cores=cores,
            environment=child_config.secret_environment(),
            listener=listener,
        )
        gateways.append(gateway)
    return gateways


def supervise_gateways(config: GatewayConfig) -> None:
    """Runs `kvrelay gateway` as several processes, until a signal asks them to stop.

    If one gateway ends, all do, and StartError says why. As with every service that is started on
    its own, restarts are left to whatever started it.
    """
    stop_signals = StopSignals()
    supervisor = Supervisor(
        log_folder=None, on_event=lambda child, kind, text: None, stop_signals=stop_signals
    )
    try:
        gateways = start_gateways(supervisor, config)
        with suppress(SystemExit):
            supervisor.watch(until=lambda: False)
        if stop_signals.asks_to_drain:
            supervisor.drain([gateways], config.shutdown_timeout)
    except SystemExit:
        pass  # A stop signal came during the start, or a second one during the drain.
    finally:
        stop_signals.ignore()
        supervisor.stop()


def _bind_listeners(config: GatewayConfig) -> list[socket.socket]:
    # This socket shares its port with nobody, so it fails if any other server has the port. One
    # with SO_REUSEPORT would quietly join another kvrelay's gateways.
    exclusive = bind(config.host, config.port, "--port")
    if config.api_server_count == 1:
        return [exclusive]
    address = exclusive.getsockname()
    family = exclusive.family
    exclusive.close()
    return [
        socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=True)
        for _ in range(config.api_server_count)
    ]

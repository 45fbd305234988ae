"""`kvrelay serve`: checks what can be checked, then starts a whole cluster on this host."""

import logging
from contextlib import suppress

from kvrelay.config.commands import ServeConfig
from kvrelay.launch.checks import check
from kvrelay.launch.child_logs import LogFolder
from kvrelay.launch.cluster import Cluster
from kvrelay.launch.display import Display
from kvrelay.launch.ray.cluster import RayCluster
from kvrelay.launch.supervisor import StopSignals, Supervisor
from kvrelay.preflight.environment.temp_folder import temp_folder
from kvrelay.services.runtime import security
from kvrelay.services.telemetry.tracing import open_tracer

# A silent child is killed this long after routers have given up on it, since it may yet come back.
_HUNG_CHILD_MARGIN_S = 22.0


def serve(config: ServeConfig) -> None:
    stop_signals = StopSignals()
    logger = logging.getLogger("kvrelay")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    display = Display()

    # These checks are quick, so they come before Ray and the model.
    security.check(config)
    temp_folder()
    open_tracer(config.otlp_traces_endpoint)

    ray = None
    if config.distributed_executor_backend == "ray":
        ray = RayCluster(config)
        if notice := ray.check_capacity():
            display.say(notice)
            config = config.with_changes(prefill_workers=0)
    checked = check(config, display, ray.hardware() if ray else None)

    logs = LogFolder.make()
    supervisor = Supervisor(logs, display.on_event, stop_signals)
    cluster = Cluster(config, checked, supervisor, display, ray)
    try:
        cluster.start()
        print(cluster.summary(logs.path), flush=True)
        with suppress(SystemExit):
            supervisor.keep_alive(patience_s=config.hang_timeout + _HUNG_CHILD_MARGIN_S)
        if stop_signals.asks_to_drain:
            cluster.drain()
    except SystemExit:
        pass  # A stop signal came during the start, or a second one during the drain.
    finally:
        stop_signals.ignore()
        display.stop_progress()
        supervisor.stop()
    if not supervisor.restarts:  # After a failure the logs are needed.
        logs.remove()

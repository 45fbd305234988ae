"""`kvrelay run-batch`: answers a file of requests, on a private cluster or a running server."""

import signal
import sqlite3
import sys

from kvrelay.batch.audits import finish_audits
from kvrelay.batch.flags import BatchConfig
from kvrelay.batch.identity import model_identity
from kvrelay.batch.interrupts import Interrupts
from kvrelay.batch.progress import Progress
from kvrelay.batch.run import Batch, open_batch
from kvrelay.batch.server import Endpoint, served_model
from kvrelay.config.server import base_url
from kvrelay.errors import StartError
from kvrelay.launch.private_cluster import private_cluster

_SIGNAL_STATUS_BASE = 128  # A shell adds the signal's number to this.


def run_batch(config: BatchConfig) -> None:
    interrupts = Interrupts()
    progress = Progress()
    try:
        with open_batch(config, progress) as batch:
            try:
                _answer(config, batch, interrupts, progress)
            except (StartError, KeyboardInterrupt, sqlite3.OperationalError):
                if batch.has_begun:
                    progress.say(f"Stopped. {batch.how_to_go_on()}")
                raise
            batch.finish()
    except KeyboardInterrupt:
        sys.exit(_SIGNAL_STATUS_BASE + (interrupts.received or signal.SIGINT))
    except sqlite3.OperationalError as error:
        raise StartError(
            f"The batch's temporary file failed: {error}. "
            "Set TMPDIR to a folder that has room for a copy of the input."
        ) from None


def _answer(config: BatchConfig, batch: Batch, interrupts: Interrupts, progress: Progress) -> None:
    if not config.model:
        key = config.api_key[0].strip() if config.api_key else None
        server = Endpoint(base_url(config.url), key)
        batch.resume(served_model(server))
        interrupts.run(batch.answer(server))
        return

    batch.resume(model_identity(config))
    if not batch.needs_server:
        interrupts.run(batch.answer(None))
        return
    with private_cluster(config) as cluster:
        server = Endpoint(cluster.url, cluster.key, cluster.has_ended)
        interrupts.run(batch.answer(server))
        if config.audit_fraction and "audit_fraction" in config.model_fields_set:
            interrupts.run(finish_audits(server, progress.say))

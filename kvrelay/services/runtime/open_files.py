"""The limit on open files, of which every connection takes one."""

import asyncio
import errno
import logging
import os
import resource
from contextlib import suppress
from pathlib import Path

OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
ADVICE = "Raise the hard limit (ulimit -Hn, systemd's LimitNOFILE or Docker's --ulimit nofile)."

_MOST_FILES = 1 << 20  # some containers allow a billion, and some programs loop over all of them
_CHECK_INTERVAL_S = 2.0
_QUIET_AFTER_WARNING_S = 60.0

logger = logging.getLogger(__name__)


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def in_use() -> int:
    return len(list(Path("/proc/self/fd").iterdir()))


def raise_limit() -> None:
    """Lifts the soft limit, usually 1,024, to the hard one. Child processes inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):  # a sandbox may forbid it, and running out is logged
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))


def watch() -> None:
    """Logs when the process is out of files. The libraries that find out first do not say so."""
    next_check_s = _CHECK_INTERVAL_S
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno in OUT_OF_FILES:
            logger.warning(
                "Out of open files (the limit is %d), so new connections must wait. %s",
                limit(),
                ADVICE,
            )
            next_check_s = _QUIET_AFTER_WARNING_S
    asyncio.get_running_loop().call_later(next_check_s, watch)

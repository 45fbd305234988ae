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

# Some containers allow a billion files, and some programs loop over every possible descriptor.
_MAX_SOFT_LIMIT = 1 << 20
_CHECK_INTERVAL_S = 2.0
_QUIET_AFTER_WARNING_S = 60.0

logger = logging.getLogger(__name__)


def limit() -> int:
    soft, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft


def in_use() -> int:
    return len(list(Path("/proc/self/fd").iterdir()))


def raise_limit() -> None:
    """Lifts the soft limit, usually 1,024, to the hard one. Child processes inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    raised = max(soft, min(hard, _MAX_SOFT_LIMIT))
    with suppress(OSError, ValueError):  # A sandbox may forbid it. `watch` then logs a shortage.
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))


def watch() -> None:
    """Checks from now on whether the process is out of files, and logs a warning when it is.

    The libraries that run into the limit first do not report it.
    """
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

"""How long an import may take before it counts as hung.

Flags are validated by pydantic, whose core is one of the native libraries that are probed. That
one probe comes before the flags are read, so it finds its timeout with the standard library.
"""

import argparse
from collections.abc import Sequence

START_TIMEOUT_S = 120
DOCTOR_TIMEOUT_S = 30
MIN_TIMEOUT_S = 0.1
MAX_TIMEOUT_S = 1e6


def peek_import_timeout(words: Sequence[str], default_s: float) -> float:
    """Returns the value of --import-timeout. A wrong one is left for the real parser to explain."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--import-timeout", "--import_timeout", type=float, default=default_s)
    try:
        timeout_s: float = parser.parse_known_args(words)[0].import_timeout
    except argparse.ArgumentError:
        return default_s
    return timeout_s if MIN_TIMEOUT_S <= timeout_s <= MAX_TIMEOUT_S else default_s

"""Sizes as vLLM writes them: 32k is 32,000, and 32K is 32,768."""

import re
from decimal import Decimal

_UNITS = {
    "k": 1000,
    "m": 1000**2,
    "g": 1000**3,
    "t": 1000**4,
    "K": 1024,
    "M": 1024**2,
    "G": 1024**3,
    "T": 1024**4,
}
_SIZE = re.compile(r"(?P<number>\d{1,20}(\.\d{1,20})?)(?P<unit>[kmgtKMGT])", re.ASCII)


def read_size(text: str) -> int | None:
    """Returns the number that `text` stands for, or None if it is not a number with a unit."""
    size = _SIZE.fullmatch(text.strip())
    if not size:
        return None
    return int(Decimal(size["number"]) * _UNITS[size["unit"]])

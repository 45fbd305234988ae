"""Damages the memory of a worker that a test has started, as a faulty memory module would."""

import os
from pathlib import Path

_LARGEST_MAPPING_BYTES = 64 << 20  # A tiny model's weights and pools lie in smaller ones.


def first_page(worker):
    """Returns the first page that a dense model's worker has filled, from its pool's memfd."""
    (path, *_) = (
        path
        for path in Path(f"/proc/{worker['pid']}/fd").iterdir()
        if path.exists() and "memfd:kvrelay-pool" in str(path.readlink())
    )
    pool = path.read_bytes()
    page_bytes = len(pool) // (worker["blocks"]["total"] + 1)
    return pool[page_bytes : 2 * page_bytes]  # The null page comes before it.


def flip_bit(worker, content, offset=0, bit=0):
    """Flips one bit of `content`, wherever the worker has it in memory."""
    pid = worker["pid"]
    flips = 0
    with Path(f"/proc/{pid}/mem").open("r+b", buffering=0) as memory:
        for start, end in _data_mappings(pid):
            try:
                data = os.pread(memory.fileno(), end - start, start)
            except OSError:
                continue  # It has been unmapped meanwhile.
            found = data.find(content)
            while found >= 0:
                flipped = bytes([content[offset] ^ (1 << bit)])
                os.pwrite(memory.fileno(), flipped, start + found + offset)
                flips += 1
                found = data.find(content, found + 1)
    assert flips, "the worker does not have these bytes"


def _data_mappings(pid):
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        addresses, permissions, _, _, _, *name = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        is_data = not name or name[0] == "[heap]" or "memfd:kvrelay" in name[0]
        if permissions.startswith("rw") and is_data and end - start <= _LARGEST_MAPPING_BYTES:
            yield start, end

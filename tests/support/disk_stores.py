"""Disk stores with pages whose content follows from their keys."""

import contextlib
import hashlib
import mmap
import os
from pathlib import Path

from kvrelay.engine.cache.pages import PageKey
from kvrelay.tiers.disk.store import SUBFOLDER, DiskStore

# The first group takes the page cache, and the second direct I/O. Neither fills its blocks.
PAGE_BYTES = (16_000, 200_000)
SMALL_FILE_BYTES = 16_384
IDENTITY = {"model": "a model", "arithmetic": "cpu-avx2, revision 1", "rank": "0 of 1"}


def open_store(folder, limit_bytes=1 << 30, page_bytes=PAGE_BYTES, **identity):
    return DiskStore(folder, limit_bytes, identity=IDENTITY | identity, page_bytes=page_bytes)


def key(number, group=0):
    return PageKey(group, number.to_bytes(16, "big"))


def keys(*range_arguments, group=0):
    return [key(number, group) for number in range(*range_arguments)]


def content(key):
    return hashlib.shake_128(key.block_hash).digest(PAGE_BYTES[key.group])


def aligned(key):
    buffer = mmap.mmap(-1, PAGE_BYTES[key.group])
    buffer[:] = content(key)
    return buffer


def write(store, *keys):
    """Returns those of the pages that are on disk now."""
    return store.write({key: aligned(key) for key in keys})


def fill(store, keys):
    assert write(store, *keys) == set(keys)


def served(store, keys):
    """Returns the keys whose pages the store gives, and checks that it gives the right bytes."""
    found = []
    for key in keys:
        buffer = mmap.mmap(-1, PAGE_BYTES[key.group])
        if store.read_into(key, buffer):
            assert buffer[:] == content(key)
            found.append(key)
    return found


def files(folder):
    """Returns the paths of a store's files, in the order of their identities and keys."""
    return sorted(Path(folder, SUBFOLDER).iterdir())


def bytes_on_device(folder):
    """Counts as du does."""
    blocks_by_inode = {}
    for path in (Path(folder, SUBFOLDER), *files(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            blocks_by_inode[status.st_ino] = status.st_blocks
    return sum(blocks_by_inode.values()) * 512

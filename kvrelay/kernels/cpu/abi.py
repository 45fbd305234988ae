"""The structures and entry points of csrc/abi.h and csrc/library.cpp."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from enum import IntEnum

from kvrelay.errors import StartError

PANEL = 64


class Kind(IntEnum):
    EMBED = 0
    RMS_NORM = 1
    LINEAR = 2
    SWIGLU = 3
    ATTENTION = 4
    SAMPLED_ROWS = 5


class Op(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        ("sampled", c_int64),
        ("input", c_void_p),
        ("in_width", c_int64),
        ("in_stride", c_int64),
        ("out", c_void_p),
        ("out_width", c_int64),
        ("out_stride", c_int64),
        ("residual", c_void_p),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("eps", c_double),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("window", c_int64),
        ("group", c_int64),
        ("q_norm", c_void_p),
        ("k_norm", c_void_p),
        ("rope", c_void_p),
        ("cache", c_void_p),
        ("page_stride_bytes", c_int64),
        ("head_stride_bytes", c_int64),
    )


class Step(ctypes.Structure):
    _fields_ = (
        ("tokens", c_int64),
        ("sampled", c_int64),
        ("spans", c_int64),
        ("token_ids", c_void_p),
        ("sampled_rows", c_void_p),
        ("span", c_void_p),
        ("tables", c_void_p),
        ("table_stride", c_int64),
    )


def open_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    if library.kvrelay_op_size() != ctypes.sizeof(Op):
        raise StartError(f"{path} was built from another version of kvrelay. Install it again.")
    library.kvrelay_open.argtypes = [c_int64]
    library.kvrelay_open.restype = c_void_p
    library.kvrelay_close.argtypes = [c_void_p]
    library.kvrelay_run.argtypes = [c_void_p, c_int64, c_void_p, c_int64, c_void_p]
    return library

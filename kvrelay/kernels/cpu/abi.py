"""The structures and entry points of the native library.

csrc/abi.h declares the same structures, field for field, and says what each field means.
"""

import ctypes
from ctypes import POINTER, Structure, c_double, c_int32, c_int64, c_void_p
from enum import IntEnum

from kvrelay.errors import StartError

PANEL_OUTPUTS = 64  # in one panel of a packed matrix
MAX_OP_INPUTS = 4
SPAN_FIELDS = 5  # a Span is this many int32, and is written straight into an array


class Kind(IntEnum):
    """Which kernel a native op runs."""

    EMBED = 0
    RMS_NORM = 1
    LINEAR = 2
    SWIGLU = 3
    GATE = 4
    EXPERTS = 5
    ATTENTION = 6
    DELTA_NET = 7
    SAMPLED_ROWS = 8
    ADD = 9
    MULTIPLY = 10
    SCALE = 11
    SILU = 12
    GELU = 13
    GELU_TANH = 14
    TANH = 15
    SIGMOID = 16
    SOFT_CAP = 17
    CONCAT = 18
    SUM_SQUARES = 19
    SECTION_NORM = 20
    INDEXER = 21


class GluKind(IntEnum):
    SILU = 0
    GELU_TANH = 1
    CLAMPED = 2


class Rows(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("width", c_int64),
        ("stride", c_int64),
    )


class Op(Structure):
    _fields_ = (
        ("kind", c_int64),
        ("on_sampled_rows", c_int64),
        ("inputs", Rows * MAX_OP_INPUTS),
        ("out", Rows),
        ("params", c_void_p),
        ("num_params", c_int64),
    )


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bias", c_void_p),
        ("input_order", c_void_p),
        ("levels", c_void_p),
        ("outputs", c_int64),
        ("inputs", c_int64),
        ("codec", c_int64),
        ("group_size", c_int64),
        ("in_offset", c_int64),
        ("out_offset", c_int64),
        ("tensor_scale", c_double),
    )


class Norm(Structure):
    _fields_ = (
        ("weight", c_void_p),
        ("eps", c_double),
    )


class ScaleParams(Structure):
    _fields_ = (
        ("factor", c_double),
        ("weight", c_void_p),
    )


class SoftCapParams(Structure):
    _fields_ = (("cap", c_double),)


class Section(Structure):
    _fields_ = (
        ("norm", Norm),
        ("width", c_int64),
        ("whole_width", c_int64),
    )


class Glu(Structure):
    _fields_ = (
        ("kind", c_int64),
        ("alpha", c_double),
        ("limit", c_double),
    )


class SwiGluParams(Structure):
    _fields_ = (
        ("gate", Matrix),
        ("up", Matrix),
        ("glu", Glu),
    )


class ExpertsParams(Structure):
    _fields_ = (
        ("matrices", c_void_p),
        ("bias", c_void_p),
        ("glu", Glu),
        ("first_expert", c_int64),
        ("local_experts", c_int64),
        ("top_k", c_int64),
        ("softmax", c_int64),
        ("groups", c_int64),
        ("top_groups", c_int64),
        ("group_rank", c_int64),
        ("normalize", c_int64),
        ("weigh_input", c_int64),
        ("scale", c_double),
        ("expert_scales", c_void_p),
    )


class Cache(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("group", c_int64),
        ("page_stride_bytes", c_int64),
        ("head_stride_bytes", c_int64),
    )


class AttentionParams(Structure):
    _fields_ = (
        ("cache", Cache),
        ("q_norm", Norm),
        ("k_norm", Norm),
        ("v_norm", Norm),
        ("sinks", c_void_p),
        ("rope_table", c_void_p),
        ("rope_frequencies", c_int64),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("latent_dim", c_int64),
        ("top_k", c_int64),
        ("window", c_int64),
        ("chunk", c_int64),
        ("fp8_scales", c_void_p),
        ("only_sampled_rows", c_int64),
        ("only_queries", c_int64),
        ("temperature_step", c_int64),
        ("temperature_shift", c_int64),
        ("temperature_gain", c_double),
        ("scale", c_double),
    )


class IndexerParams(Structure):
    _fields_ = (
        ("cache", Cache),
        ("key_norm", Norm),
        ("key_bias", c_void_p),
        ("rope_table", c_void_p),
        ("rope_frequencies", c_int64),
        ("heads", c_int64),
        ("head_dim", c_int64),
        ("top_k", c_int64),
        ("is_fp8", c_int64),
    )


class DeltaNetParams(Structure):
    _fields_ = (
        ("cache", Cache),
        ("norm", Norm),
        ("convolution", c_void_p),
        ("decay_rate", c_void_p),
        ("decay_bias", c_void_p),
        ("key_heads", c_int64),
        ("value_heads_per_key", c_int64),
        ("key_dim", c_int64),
        ("value_dim", c_int64),
        ("conv_kernel_size", c_int64),
    )


class Step(Structure):
    _fields_ = (
        ("num_tokens", c_int64),
        ("num_sampled", c_int64),
        ("num_page_spans", c_int64),
        ("num_sequences", c_int64),
        ("token_ids", c_void_p),
        ("sampled_rows", c_void_p),
        ("page_spans", c_void_p),
        ("sequences", c_void_p),
        ("tables", c_void_p),
    )


class CoreSharing(Structure):
    _fields_ = (
        ("own_busy_until_ns", POINTER(c_int64)),
        ("neighbour_busy_until_ns", POINTER(c_int64)),
        ("neighbour_cpus", POINTER(c_int32)),
        ("num_neighbour_cpus", c_int64),
    )


def open_library(path: str) -> ctypes.CDLL:
    """Loads a native library. Raises StartError if it was built from other sources."""
    library = ctypes.CDLL(path)
    structures = (Op, Matrix, ExpertsParams, AttentionParams, IndexerParams, DeltaNetParams, Step)
    if library.kvrelay_op_size() != sum(map(ctypes.sizeof, structures)) + len(Kind):
        raise StartError(f"{path} was built from another version of kvrelay. Install it again.")
    library.kvrelay_open.argtypes = [c_int64, POINTER(CoreSharing)]
    library.kvrelay_open.restype = c_void_p
    library.kvrelay_close.argtypes = [c_void_p]
    library.kvrelay_run.argtypes = [c_void_p, c_int64, c_void_p, c_int64, c_void_p]
    return library

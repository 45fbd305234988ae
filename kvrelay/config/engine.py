"""How a worker loads and runs its model."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, field_validator, model_validator

from kvrelay.config.options import MAX_FLOAT, MAX_INT, Options, flag, read_json
from kvrelay.config.sizes import read_size
from kvrelay.config.speculation import SpeculativeConfig, read_ngram_config
from kvrelay.errors import StartError
from kvrelay.kernels.choice import INTERPRETER, NATIVE, REFERENCE, TRITON, choose_device

_GPU_STEP_TOKENS = 2048
_CPU_STEP_TOKENS = 256
_DTYPE_ALIASES = {"auto": "bfloat16", "float": "float32", "half": "float16"}
_MAX_BYTES = 2**50
_GIB = 2**30
_MAX_GIB = _MAX_BYTES // _GIB
_DISK_CACHE_GIB = 20
# The tokenizer and the stop tokens are read from the model's files, where no override reaches.
_FIXED_CONFIG_KEYS = {"model_type", "eos_token_id"}


def _check_config_overrides(text: str) -> str:
    overrides = read_json(text, dict, example='{"rope_theta": 1e6}')
    keys = set(overrides)
    if isinstance(overrides.get("text_config"), dict):
        keys.update(overrides["text_config"])
    if fixed := keys & _FIXED_CONFIG_KEYS:
        raise ValueError(f"cannot set {min(fixed)}: edit a copy of config.json")
    return json.dumps(overrides)


def _absolute_folder(text: str) -> str:
    """Workers and their ranks may have another working directory, and another home."""
    if not text.strip():
        raise ValueError("the folder's name is empty. Name a folder, or leave the flag out")
    if "://" in text or "\0" in text:
        raise ValueError(f"{text!r} is not the path of a folder")
    try:
        os.fsencode(text)
        return str(Path(text).expanduser().absolute())
    except UnicodeEncodeError:
        raise ValueError(f"{text!a} cannot be a file's name in this locale. Use UTF-8") from None
    except RuntimeError:
        raise ValueError(f"{text!r} begins with a home folder that is not known") from None


ConfigOverrides = Annotated[str, AfterValidator(_check_config_overrides)]
Folder = Annotated[str, AfterValidator(_absolute_folder)]
Dtype = Literal["auto", "bfloat16", "float32", "float", "float16", "half"]
Quantization = Literal[
    "int8",
    "fp8",
    "bitsandbytes",
    "compressed-tensors",
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "moe_wna16",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
    "mxfp4",
]
KvCacheDtype = Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]
_KERNELS = ("auto", TRITON, *NATIVE, REFERENCE, INTERPRETER)


class EngineOptions(Options):
    """How a worker loads and runs its model."""

    dtype: Dtype = flag("auto", "auto is bfloat16, or on a GPU a checkpoint's float16")
    kv_cache_dtype: KvCacheDtype = flag("auto", "auto is --dtype; only fp8 may differ from that")
    quantization: Quantization | None = flag(
        None, "int8, fp8 or bitsandbytes quantizes a plain checkpoint while loading", aliases=["-q"]
    )
    load_format: Literal["auto", "safetensors", "bitsandbytes", "dummy"] = flag(
        "auto", "dummy gives random weights, for benchmarks"
    )
    trust_remote_code: bool = flag(False, "run a checkpoint's tokenizer code, if it needs any")
    device: Literal["auto", "cpu", "cuda"] = flag("auto", "auto is a GPU, if one can be used")
    kernels: Literal[_KERNELS] = flag("auto", "auto is the fastest")  # type: ignore[valid-type]
    kv_cache_tokens: int | None = flag(
        None, "size of each pool (default: by memory)", ge=1, le=MAX_INT
    )
    kv_cache_memory_bytes: int | None = flag(
        None,
        "size of each rank's pools in bytes, such as 20G; it overrides --gpu-memory-utilization",
        ge=1,
        le=_MAX_BYTES,
        aliases=["--kv-cache-memory"],
    )
    max_model_len: int | None = flag(
        None, "most tokens in a prompt and its reply", ge=2, le=MAX_INT
    )
    fitted_context: int | None = flag(
        None, "the context that `serve` has found room for", ge=1, le=MAX_INT, internal=True
    )
    fitted_window_tokens: int | None = flag(
        None, "the windowed pool that `serve` has found room for", ge=1, le=MAX_INT, internal=True
    )
    max_num_seqs: int = flag(128, "most running requests on a worker", ge=1, le=MAX_INT)
    max_num_batched_tokens: int | None = flag(
        None,
        f"most tokens in a step (default {_GPU_STEP_TOKENS} on a GPU, else {_CPU_STEP_TOKENS})",
        ge=1,
        le=MAX_INT,
    )
    enable_prefix_caching: bool = flag(True, "reuse the KV of prompts that begin alike")
    kv_offloading_size: float = flag(
        0.0,
        "GiB of host memory in which each worker keeps KV, over all its ranks",
        ge=0,
        le=_MAX_GIB,
        metavar="GIB",
    )
    kv_disk_cache: Folder | None = flag(
        None, "a folder in which the workers of a host keep KV across restarts", metavar="DIR"
    )
    kv_disk_cache_size: float | None = flag(
        None,
        f"most GiB in that folder, for all its workers together (default {_DISK_CACHE_GIB})",
        ge=0.001,
        le=_MAX_GIB,
        metavar="GIB",
    )
    speculative_config: SpeculativeConfig | None = flag(
        None,
        'draft tokens by n-gram lookup: {"method": "ngram", "num_speculative_tokens": 5}',
        metavar="JSON",
        aliases=["-sc"],
    )
    gpu_memory_utilization: float = flag(
        0.9, "the share of each GPU that its workers use together", ge=0.01, le=1
    )
    cpu_offload_gb: float = flag(
        0.0, "GiB of each GPU's weights to keep on the host", ge=0, le=MAX_FLOAT
    )
    offload_backend: Literal["auto", "uva"] = flag("auto", "how the GPU reads offloaded weights")
    enforce_eager: bool = flag(False, "capture no CUDA graphs")
    download_dir: str | None = flag(None, "where to keep models from the hub", metavar="FOLDER")
    revision: str | None = flag(
        None, "a branch, tag or commit of a model from the hub (default main)", metavar="NAME"
    )
    tokenizer: str | None = flag(
        None, "a hub name or a folder with the tokenizer (default MODEL)", metavar="NAME"
    )
    tokenizer_revision: str | None = flag(
        None, "a branch, tag or commit of the tokenizer (default --revision)", metavar="NAME"
    )
    hf_overrides: ConfigOverrides | None = flag(
        None, "changes to the model's config.json", metavar="JSON"
    )

    @field_validator(
        "kv_cache_tokens",
        "kv_cache_memory_bytes",
        "max_model_len",
        "max_num_batched_tokens",
        mode="before",
    )
    @classmethod
    def _expand_unit(cls, value: object) -> object:
        size = read_size(str(value))
        return value if size is None else size

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _accept_auto_length(cls, value: object) -> object:
        """Takes vLLM's two ways to ask for the longest context that fits, which is the default."""
        return None if str(value).lower() in ("-1", "auto") else value

    @field_validator("kv_offloading_size", "kv_disk_cache_size", mode="before")
    @classmethod
    def _read_gib(cls, value: object) -> object:
        """A plain number is in GiB. A size with a unit, such as 512M, is converted."""
        size_bytes = read_size(str(value))
        return value if size_bytes is None else size_bytes / _GIB

    @field_validator("kv_offloading_size", mode="before")
    @classmethod
    def _accept_no_offloading(cls, value: object) -> object:
        """Takes vLLM's way to spell out the default."""
        return 0 if value == "None" else value

    @model_validator(mode="after")
    def _check_disk_cache_has_folder(self) -> Self:
        if self.kv_disk_cache_size and not self.kv_disk_cache:
            raise ValueError("--kv-disk-cache-size needs a folder: give --kv-disk-cache DIR too")
        return self

    @model_validator(mode="after")
    def _check_one_pool_size(self) -> Self:
        if self.kv_cache_tokens and self.kv_cache_memory_bytes:
            raise ValueError("give either --kv-cache-tokens or --kv-cache-memory-bytes")
        return self

    def without_float16(self) -> Self:
        """Settles `--dtype` for a model whose activations are too large for float16."""
        if self.storage_dtype == "float16":
            raise StartError(
                f"--dtype {self.dtype}: this model's activations overflow float16. Use bfloat16."
            )
        return self.with_changes(dtype="bfloat16") if self.dtype == "auto" else self

    def for_checkpoint(self, saved_dtype: str | None) -> Self:
        """Settles `--dtype auto`. As in vLLM, a float32 checkpoint runs in bfloat16."""
        if self.dtype == "auto" and saved_dtype in ("float16", "half") and self._has_float16:
            return self.with_changes(dtype="float16")
        return self

    def check_kv_cache_dtype(self) -> None:
        """Raises StartError for a cache of another 16-bit type. `for_checkpoint` comes first."""
        if self.kv_dtype != "fp8" and self.kv_cache_dtype not in ("auto", self._requested_dtype):
            raise StartError(
                f"--kv-cache-dtype {self.kv_cache_dtype} differs from the model's "
                f"{self._requested_dtype}. Leave it out, or give --dtype {self.kv_cache_dtype} too."
            )

    @property
    def host_tier_bytes(self) -> int:
        return int(self.kv_offloading_size * _GIB)

    @property
    def disk_tier_bytes(self) -> int:
        if self.kv_disk_cache is None:
            return 0
        return int((self.kv_disk_cache_size or _DISK_CACHE_GIB) * _GIB)

    @property
    def config_overrides(self) -> dict[str, Any]:
        return dict(json.loads(self.hf_overrides or "{}"))

    @property
    def on_gpu(self) -> bool:
        return choose_device(self.device, self.kernels) == "cuda"

    @property
    def step_tokens(self) -> int:
        if self.max_num_batched_tokens:
            return self.max_num_batched_tokens
        return _GPU_STEP_TOKENS if self.on_gpu else _CPU_STEP_TOKENS

    @property
    def max_draft_tokens(self) -> int:
        if self.speculative_config is None:
            return 0
        return read_ngram_config(self.speculative_config).num_speculative_tokens

    @property
    def storage_dtype(self) -> str:
        """The type of dense weights in memory."""
        if self.asks_for_float16 and not self._has_float16:
            return "bfloat16"
        return self._requested_dtype

    @property
    def asks_for_float16(self) -> bool:
        return self._requested_dtype == "float16"

    @property
    def kv_dtype(self) -> str:
        return "fp8" if self.kv_cache_dtype.startswith("fp8") else self.storage_dtype

    @property
    def method(self) -> str | None:
        """The method of quantization. As in vLLM, the bitsandbytes format implies its method."""
        if self.quantization:
            return self.quantization
        return "bitsandbytes" if self.load_format == "bitsandbytes" else None

    @property
    def dummy(self) -> bool:
        """Whether the weights are random, and so need no checkpoint."""
        return self.load_format == "dummy"

    @property
    def _requested_dtype(self) -> str:
        return _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @property
    def _has_float16(self) -> bool:
        """Whether the kernels can use float16, which only Triton's can."""
        return self.on_gpu or self.kernels == INTERPRETER

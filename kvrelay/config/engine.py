"""How a worker loads and runs its model."""

import argparse
import json
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.config.options import Options, context_length, flag, number, token_count, whole
from kvrelay.config.speculation import speculative_config
from kvrelay.kernels.choice import INTERPRETER, NATIVE, REFERENCE, TRITON, choose_device

_DTYPES = {"auto": "bfloat16", "bfloat16": "bfloat16", "float32": "float32", "float": "float32"}
_DTYPES |= {"float16": "float16", "half": "float16"}
_QUANTIZATIONS = ["int8", "fp8", "bitsandbytes", "compressed-tensors", "awq", "awq_marlin"]
_QUANTIZATIONS += ["gptq", "gptq_marlin"]


def _config_overrides(text: str) -> str:
    try:
        overrides = json.loads(text)
    except (ValueError, RecursionError):
        overrides = None
    if not isinstance(overrides, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not JSON like '{{"rope_theta": 1e6}}'""")
    text_config = overrides.get("text_config")
    names = {*overrides, *(text_config if isinstance(text_config, dict) else ())}
    # The tokenizer and the stop tokens are read from the files themselves.
    if fixed := names & {"model_type", "eos_token_id"}:
        raise argparse.ArgumentTypeError(f"cannot set {min(fixed)}: edit a copy of config.json")
    return json.dumps(overrides)


@dataclass(frozen=True)
class EngineOptions(Options):
    """The engine."""

    dtype: str = flag(
        "auto", "auto is bfloat16, or on a GPU a checkpoint's float16", choices=list(_DTYPES)
    )
    kv_cache_dtype: str = flag("auto", "auto is --dtype", choices=["auto", "fp8", "fp8_e4m3"])
    quantization: str | None = flag(
        None,
        "int8, fp8 or bitsandbytes quantizes a plain checkpoint while loading",
        choices=_QUANTIZATIONS,
        aliases=["-q"],
    )
    load_format: str = flag(
        "auto",
        "dummy gives random weights, for benchmarks",
        choices=["auto", "safetensors", "bitsandbytes", "dummy"],
    )
    trust_remote_code: bool = flag(False, "run a checkpoint's tokenizer code, if it needs any")
    device: str = flag("auto", "auto is a GPU, if one can be used", choices=["auto", "cpu", "cuda"])
    kernels: str = flag(
        "auto", "auto is the fastest", choices=["auto", TRITON, *NATIVE, REFERENCE, INTERPRETER]
    )
    kv_cache_tokens: int | None = flag(None, "size of each pool (default: by memory)", token_count)
    max_model_len: int | None = flag(None, "most tokens in a prompt and its reply", context_length)
    max_num_seqs: int = flag(128, "most running requests on a worker", whole())
    max_num_batched_tokens: int | None = flag(
        None, "most tokens in a step (default 2048 on a GPU, else 256)", token_count
    )
    enable_prefix_caching: bool = flag(True, "reuse the KV of prompts that begin alike")
    speculative_config: str | None = flag(
        None,
        'guess tokens by n-gram lookup: {"method": "ngram", "num_speculative_tokens": 5}',
        speculative_config,
        metavar="JSON",
    )
    gpu_memory_utilization: float = flag(
        0.9, "the share of each GPU that its workers use together", number(0.01, 1)
    )
    cpu_offload_gb: float = flag(0.0, "GiB of each GPU's weights to keep on the host", number(0))
    offload_backend: str = flag("auto", "how the GPU reads them", choices=["auto", "uva"])
    enforce_eager: bool = flag(False, "capture no CUDA graphs")
    download_dir: str | None = flag(None, "where to keep models from the hub", metavar="FOLDER")
    revision: str | None = flag(
        None, "a branch, tag or commit of a model from the hub (default main)", metavar="NAME"
    )
    hf_overrides: str | None = flag(
        None, "changes to the model's config.json", _config_overrides, metavar="JSON"
    )

    def for_checkpoint(self, saved_dtype: str | None) -> "EngineOptions":
        """Settles `--dtype auto`. As in vLLM, a float32 checkpoint runs in bfloat16."""
        if self.dtype == "auto" and saved_dtype in ("float16", "half") and self._has_float16:
            return replace(self, dtype="float16")
        return self

    @property
    def config_overrides(self) -> dict[str, Any]:
        return dict(json.loads(self.hf_overrides or "{}"))

    @property
    def _has_float16(self) -> bool:
        """No CPU kernel has it."""
        return self.on_gpu or self.kernels == INTERPRETER

    @property
    def on_gpu(self) -> bool:
        return choose_device(self.device, self.kernels) == "cuda"

    @property
    def step_tokens(self) -> int:
        return self.max_num_batched_tokens or (2048 if self.on_gpu else 256)

    @property
    def storage_dtype(self) -> str:
        """The type of dense weights in memory."""
        if self.asks_for_float16 and not self._has_float16:
            return "bfloat16"
        return _DTYPES[self.dtype]

    @property
    def asks_for_float16(self) -> bool:
        return _DTYPES[self.dtype] == "float16"

    @property
    def kv_dtype(self) -> str:
        return self.storage_dtype if self.kv_cache_dtype == "auto" else "fp8"

    @property
    def method(self) -> str | None:
        """Of quantization. As in vLLM, the bitsandbytes format implies its method."""
        return self.quantization or ("bitsandbytes" if self.load_format == "bitsandbytes" else None)

    @property
    def dummy(self) -> bool:
        return self.load_format == "dummy"

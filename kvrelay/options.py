"""Internal. The settings that commands hand to services."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineOptions:
    """Each field is the flag of the same name."""

    dtype: str = "auto"
    device: str = "auto"
    kernels: str = "auto"
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int = 256
    enable_prefix_caching: bool = True
    served_model_name: str | None = None

    @property
    def storage_dtype(self) -> str:
        """The type of weights and KV in memory."""
        return "bfloat16" if self.dtype == "auto" else self.dtype


@dataclass(frozen=True)
class Listen:
    host: str
    port: int  # 0: any free port
    advertise_host: str | None = None

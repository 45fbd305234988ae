"""RoPE frequencies under each supported scaling."""

import math
from typing import Literal, Self

import numpy as np
import numpy.typing as npt
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from kvrelay.graph.ops import Rope

_YARN_MSCALE_SLOPE = 0.1  # YaRN scales attention by 1 + 0.1 * ln(factor).


class RopeConfig(BaseModel, frozen=True):
    """The `rope_parameters` of a config."""

    rope_type: Literal[
        "default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"
    ] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    # Only for llama3 scaling:
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # Only for YaRN:
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: float | None = None  # for LongRoPE too
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # Only for LongRoPE. Each frequency is divided by its own factor.
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.factor is None and self.rope_type in ("linear", "llama3"):
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        if self.rope_theta == 1 and self.rope_type == "yarn":  # It is the base of a logarithm.
            raise ValueError("yarn scaling needs a rope_theta other than 1")
        if self.rope_type == "longrope" and (self.original_max_position_embeddings or 0) < 2:
            raise ValueError("longrope scaling needs original_max_position_embeddings")
        return self

    def rotary_dim(self, head_dim: int) -> int:
        """Returns how many of a head's dimensions are paired up. Proportional RoPE pairs all."""
        if self.rope_type == "proportional":
            return head_dim
        return int(head_dim * self.partial_rotary_factor)

    def check_head(self, head_dim: int) -> None:
        """Raises ValueError if a head of this size cannot be rotated."""
        rotary_dim = self.rotary_dim(head_dim)
        if rotary_dim == 0 or rotary_dim % 2:
            raise ValueError(f"RoPE rotates pairs, and would get {rotary_dim} dimensions of a head")
        pairs = rotary_dim // 2
        has_all_factors = len(self.short_factor) == len(self.long_factor) == pairs
        if self.rope_type == "longrope" and not has_all_factors:
            raise ValueError(f"short_factor and long_factor must each have {pairs} entries")

    def with_short_factors(self) -> Self:
        """`build` always reads `long_factor`, so this puts the short factors in its place."""
        return self.model_copy(update={"long_factor": self.short_factor})

    def max_positions(self, max_position_embeddings: int) -> int:
        """Returns how long a sequence may be.

        Dynamic scaling does not extend the context here. It begins only past the config's length,
        where each new token would outdate every cached key.
        """
        if self.factor is None or self.rope_type not in ("linear", "yarn"):
            return max_position_embeddings
        trained_positions = self.original_max_position_embeddings or max_position_embeddings
        return max(max_position_embeddings, int(trained_positions * self.factor))

    def softmax_mscale(self) -> float:
        """Returns the factor by which DeepSeek corrects attention scores for a longer context."""
        if self.rope_type == "default" or not (self.mscale_all_dim and self.factor):
            return 1.0
        log_factor = math.log(max(self.factor, 1.0))
        return (1 + _YARN_MSCALE_SLOPE * self.mscale_all_dim * log_factor) ** 2

    def build(self, head_dim: int, max_position_embeddings: int) -> Rope:
        rotary_dim = self.rotary_dim(head_dim)
        pairs = np.arange(rotary_dim // 2)
        frequencies = self.rope_theta ** (-2.0 * pairs / rotary_dim)
        trained_positions = self.original_max_position_embeddings or max_position_embeddings
        factor = self.factor or max_position_embeddings / trained_positions

        if self.rope_type == "longrope":
            scaled = frequencies / np.array(self.long_factor)
            return Rope(tuple(scaled.tolist()), self._longrope_magnitude(factor, trained_positions))
        if self.rope_type == "proportional":
            turning_pairs = int(self.partial_rotary_factor * head_dim // 2)
            scaled = np.where(pairs < turning_pairs, frequencies / (self.factor or 1.0), 0.0)
            return Rope(tuple(scaled.tolist()))

        # The ramp is 1 for a frequency that is divided by the factor, and 0 for one that is kept.
        ramp = np.zeros(len(pairs))
        magnitude = 1.0
        if self.rope_type == "linear":
            ramp += 1
        elif self.rope_type == "llama3":
            ramp = self._llama3_ramp(frequencies, trained_positions)
        elif self.rope_type == "yarn":
            ramp = self._yarn_ramp(rotary_dim, trained_positions)
            magnitude = self._yarn_magnitude(factor)
        ramp = ramp.clip(0, 1)
        scaled = frequencies * (1 - ramp + ramp / factor)
        return Rope(tuple(scaled.tolist()), magnitude)

    def _llama3_ramp(
        self, frequencies: npt.NDArray[np.float64], trained_positions: int
    ) -> npt.NDArray[np.float64]:
        turns = frequencies * trained_positions / math.tau
        band = max(self.high_freq_factor - self.low_freq_factor, 1e-9)  # Scout's two are equal.
        return (self.high_freq_factor - turns) / band

    def _yarn_ramp(self, rotary_dim: int, trained_positions: int) -> npt.NDArray[np.float64]:
        def pair_that_turns(times: float) -> float:
            """Returns which pair of dimensions turns that often within the trained context."""
            inverse_frequency = trained_positions / (times * math.tau)
            return rotary_dim / 2 * math.log(inverse_frequency, self.rope_theta)

        low = pair_that_turns(self.beta_fast)
        high = pair_that_turns(self.beta_slow)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, rotary_dim - 1)
        band = high - low or 0.001  # as in transformers
        return (np.arange(rotary_dim // 2) - low) / band

    def _longrope_magnitude(self, factor: float, trained_positions: int) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(factor, 1.0), trained_positions))

    def _yarn_magnitude(self, factor: float) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = _YARN_MSCALE_SLOPE * math.log(max(factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

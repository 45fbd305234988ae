"""RoPE frequencies under each supported scaling."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from kvrelay.graph.ops import Rope


class RopeConfig(BaseModel, frozen=True):
    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    # llama3
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # yarn
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    @model_validator(mode="after")
    def _has_factor(self) -> Self:
        if self.factor is None and self.rope_type in ("linear", "llama3"):
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        return self

    def max_positions(self, configured: int) -> int:
        """How long a sequence may be, given the config's max_position_embeddings."""
        # Dynamic scaling begins only past that length, where it would outdate every cached key.
        if self.factor is None or self.rope_type not in ("linear", "yarn"):
            return configured
        trained = self.original_max_position_embeddings or configured
        return max(configured, int(trained * self.factor))

    def score_gain(self) -> float:
        """DeepSeek's correction to attention scores for a stretched context."""
        if self.rope_type == "default" or not (self.mscale_all_dim and self.factor):
            return 1.0
        return (1 + 0.1 * self.mscale_all_dim * math.log(max(self.factor, 1.0))) ** 2

    def build(self, head_dim: int, configured_positions: int) -> Rope:
        head_dim = int(head_dim * self.partial_rotary_factor)
        pairs = np.arange(head_dim // 2)
        frequencies = self.rope_theta ** (-2.0 * pairs / head_dim)
        trained = self.original_max_position_embeddings or configured_positions
        factor = self.factor or configured_positions / trained
        magnitude = 1.0
        # `slowed` is 1 for a frequency that is divided by the factor, and 0 for one that is kept.
        slowed = np.zeros(len(pairs))
        if self.rope_type == "linear":
            slowed += 1
        elif self.rope_type == "llama3":
            turns = frequencies * trained / math.tau
            band = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
            slowed = (self.high_freq_factor - turns) / band
        elif self.rope_type == "yarn":
            low, high = (
                head_dim / 2 * math.log(trained / (turns * math.tau), self.rope_theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, head_dim - 1)
            slowed = (pairs - low) / (high - low or 0.001)
            magnitude = self._yarn_magnitude(factor)
        slowed = slowed.clip(0, 1)
        return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), magnitude)

    def _yarn_magnitude(self, factor: float) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

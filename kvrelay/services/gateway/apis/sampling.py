"""The sampling parameters that every protocol takes, under vLLM's names.

Only types are checked here. The router checks ranges, for HTTP and gRPC alike.
"""

from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.bodies import Int64, Items, JsonObject


class SamplingFields(JsonObject):
    """A protocol adds its own name for `max_tokens`, and whatever else only it has."""

    map_fields: ClassVar[tuple[str, ...]] = ("logit_bias",)

    cache_salt: str = ""
    min_tokens: Int64 | None = None
    temperature: float | None = None
    top_k: Int64 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Int64, float] | None = None
    allowed_token_ids: Annotated[Items[Int64], Field(min_length=1)] | None = None
    bad_words: Items[str] | None = None
    seed: Int64 | None = None
    ignore_eos: bool | None = None
    stop: Items[str] | None = None
    stop_token_ids: Items[Int64] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        if not isinstance(stop, str):
            return stop
        return [stop] if stop else []

    def new_request(self, model: str, **more_sampling: Any) -> inference_pb2.GenerateRequest:
        """Returns a request without its input. `more_sampling` has fields of SamplingParams."""
        sampling = {name: getattr(self, name) for name in _SAMPLING_FIELDS} | more_sampling
        return inference_pb2.GenerateRequest(
            model=model,
            sampling=inference_pb2.SamplingParams(**sampling),
            cache_salt=self.cache_salt,
        )


# Each of these goes to the field of SamplingParams that has its name.
_SAMPLING_FIELDS = SamplingFields.model_fields.keys() - {"cache_salt"}

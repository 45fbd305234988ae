"""The three spellings of structured output: OpenAI's, vLLM's, and vLLM's older guided_ fields."""

from typing import Any, Literal, NamedTuple

from pydantic import Field

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.bodies import Items, JsonObject, compact

Schema = dict[str, Any] | str


class JsonSchema(JsonObject):
    name: str = ""
    description: str = ""
    content: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = True  # a schema is always enforced


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(JsonObject):
    unsupported_fields = {"structural_tag": (), "disable_additional_properties": (False,)}
    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None


class Constraint(NamedTuple):
    field: str  # as the client spelled it
    kind: str  # the field of StructuredOutput
    value: Any


class StructuredOutputFields(JsonObject):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def structured_output(self) -> inference_pb2.StructuredOutput | None:
        constraints = self.constraints()
        all_ask_for_any_object = {c.kind for c in constraints} == {"json_object"}
        if len(constraints) > 1 and not all_ask_for_any_object:
            fields = " and ".join(constraint.field for constraint in constraints)
            message = f"Ask for one kind of structured output, not for {fields}."
            raise RequestError(message, "structured_outputs")
        if not constraints:
            return None
        _, kind, value = constraints[0]
        if isinstance(value, dict | list):
            value = {"choices": value} if kind == "choice" else compact(value)
        return inference_pb2.StructuredOutput(
            whitespace_pattern=self._whitespace_pattern(), **{kind: value}
        )

    def constraints(self) -> list[Constraint]:
        """Every constraint that the request gives, in any spelling."""
        openai = self.response_format
        vllm = self.structured_outputs
        if openai.type == "json_schema" and not openai.json_schema:
            raise RequestError("response_format lacks its json_schema.", "response_format")
        has_schema = openai.json_schema and "content" in openai.json_schema.model_fields_set
        if openai.type != "json_schema" and has_schema:
            message = f'response_format has a json_schema, so its type cannot be "{openai.type}".'
            raise RequestError(message, "response_format")
        named_schema = openai.json_schema if openai.type == "json_schema" else None
        openai_schema = named_schema.content if named_schema else None
        offered = [
            Constraint("response_format", "json_schema", openai_schema),
            Constraint("response_format", "json_object", openai.type == "json_object" or None),
            Constraint("structured_outputs.json", "json_schema", vllm.json_schema),
            Constraint("structured_outputs.json_object", "json_object", vllm.json_object or None),
            Constraint("structured_outputs.regex", "regex", vllm.regex),
            Constraint("structured_outputs.choice", "choice", vllm.choice),
            Constraint("structured_outputs.grammar", "grammar", vllm.grammar),
            Constraint("guided_json", "json_schema", self.guided_json),
            Constraint("guided_regex", "regex", self.guided_regex),
            Constraint("guided_choice", "choice", self.guided_choice),
            Constraint("guided_grammar", "grammar", self.guided_grammar),
        ]
        return [constraint for constraint in offered if constraint.value is not None]

    def _whitespace_pattern(self) -> str | None:
        vllm = self.structured_outputs
        patterns = {vllm.whitespace_pattern, self.guided_whitespace_pattern} - {None}
        if vllm.disable_any_whitespace:
            patterns.add("")
        if len(patterns) > 1:
            raise RequestError(
                "Give only one of whitespace_pattern, guided_whitespace_pattern and "
                "disable_any_whitespace.",
                "structured_outputs",
            )
        return patterns.pop() if patterns else None

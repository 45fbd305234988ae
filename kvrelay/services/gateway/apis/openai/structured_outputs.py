"""The three ways to ask for structured output: OpenAI's, vLLM's, and vLLM's guided_ fields."""

from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.bodies import Items, JsonObject, UnsupportedFields, compact_json

Schema = dict[str, Any] | str


class JsonSchema(JsonObject):
    name: str = ""
    description: str = ""
    content: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool = True  # A schema is enforced whatever this says.


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema_to_enforce(self) -> dict[str, Any] | None:
        """Returns the schema, if any. Raises if the type and the schema contradict each other."""
        if self.type == "json_schema":
            if self.json_schema is None:
                raise RequestError("response_format lacks its json_schema.", "response_format")
            return self.json_schema.content
        if self.json_schema and "content" in self.json_schema.model_fields_set:
            message = f'response_format has a json_schema, so its type cannot be "{self.type}".'
            raise RequestError(message, "response_format")
        return None


class StructuredOutputs(JsonObject):
    unsupported_fields: ClassVar[UnsupportedFields] = {"structural_tag": ()}

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False  # Objects are closed whatever this says.
    whitespace_pattern: str | None = None


class Constraint(NamedTuple):
    field: str  # the name that the client used
    kind: str  # the field of the router's StructuredOutput
    value: Any
    # OpenAI's and Anthropic's formats describe a message's text. vLLM's fields describe all that
    # is generated.
    is_for_text: bool = False


class StructuredOutputFields(JsonObject):
    """The fields of a request that constrain its reply."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def structured_output(self, *, forces_call: bool) -> inference_pb2.StructuredOutput | None:
        """Returns the request's one constraint. Raises if there are several, to drop none."""
        constraints = self.constraints()
        if not constraints:
            return None
        all_ask_for_any_object = all(constraint.kind == "json_object" for constraint in constraints)
        if len(constraints) > 1 and not all_ask_for_any_object:
            fields = " and ".join(constraint.field for constraint in constraints)
            message = f"Ask for one kind of structured output, not for {fields}."
            raise RequestError(message, "structured_outputs")

        whitespace_pattern = self._whitespace_pattern()
        if forces_call:
            for constraint in constraints:
                if not constraint.is_for_text:
                    message = f"{constraint.field} cannot go with a tool_choice that forces a call."
                    raise RequestError(message, "tool_choice")
            return None  # A message with a forced call has no text.

        kind = constraints[0].kind
        value = constraints[0].value
        if kind == "choice":
            value = inference_pb2.Choices(choices=value)
        elif isinstance(value, dict):
            value = compact_json(value)
        return inference_pb2.StructuredOutput(
            whitespace_pattern=whitespace_pattern, **{kind: value}
        )

    def constraints(self) -> list[Constraint]:
        """Returns every constraint that the request gives, in any of the three ways."""
        openai = self.response_format
        vllm = self.structured_outputs
        response_format = partial(Constraint, "response_format", is_for_text=True)
        possible = [
            response_format("json_schema", openai.schema_to_enforce()),
            response_format("json_object", openai.type == "json_object" or None),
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
        return [constraint for constraint in possible if constraint.value is not None]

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

"""The bodies of Anthropic's two routes, and their translation into the router's requests.

Only types are checked here. The router checks ranges, for HTTP and gRPC alike.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.apis.anthropic.blocks import TextContent
from kvrelay.services.gateway.apis.anthropic.messages import (
    ChatWriter,
    InputMessage,
    TurnConfig,
    tools_on_offer,
)
from kvrelay.services.gateway.apis.anthropic.tools import (
    FiniteObject,
    ToolChoice,
    ToolDefinition,
    deferred_tools,
)
from kvrelay.services.gateway.apis.openai.requests import UNSUPPORTED_IN_OTHER_PROTOCOLS
from kvrelay.services.gateway.apis.openai.structured_outputs import (
    Constraint,
    StructuredOutputFields,
)
from kvrelay.services.gateway.apis.sampling import SamplingFields
from kvrelay.services.gateway.bodies import (
    Int64,
    Items,
    JsonObject,
    RequestBody,
    UnsupportedFields,
    compact_json,
)
from kvrelay.services.gateway.notices import warn_once


class ThinkingConfig(JsonObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Int64 | None = None
    display: Literal["summarized", "updates", "titles", "omitted"] = "summarized"


class OutputFormat(JsonObject):
    type: Literal["json_schema"]
    content: FiniteObject = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: dict[str, Any] | None = None


class ContextEdit(JsonObject):
    type: str
    keep: Any = None

    @property
    def changes_nothing(self) -> bool:
        return self.type.startswith("clear_thinking_") and self.keep in ("all", {"type": "all"})


class ContextManagement(JsonObject):
    edits: Items[ContextEdit] = Field(default=[])


class PromptFields(RequestBody):
    """The fields that go into the chat template, which both routes take."""

    unsupported_fields: ClassVar[UnsupportedFields] = {
        **UNSUPPORTED_IN_OTHER_PROTOCOLS,
        "chat_template": (),  # A client's template would run on the server.
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": (),
        "thread": (),
    }
    renamed_fields: ClassVar[Mapping[str, str]] = {
        "max_completion_tokens": "max_tokens",
        "reasoning_effort": "output_config.effort",
    }
    ignored_fields = frozenset(
        "metadata cache_control service_tier speed inference_geo diagnostics billing_policy "
        "fallbacks fallback_credit_token anthropic_version anthropic_beta betas".split()
    )

    model: str = ""
    system: TextContent = Field(default=[])
    messages: Items[InputMessage] = Field(min_length=1)
    tools: Items[ToolDefinition] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of output_config.format
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: FiniteObject = Field(default={})

    def fill_chat(self, chat: inference_pb2.Chat) -> None:
        """Writes into the request's own message, which saves a copy of a long chat."""
        tools = tools_on_offer(self.tools, self.messages)
        deferred = deferred_tools(tools, self.tool_choice)
        ChatWriter(chat, deferred).write(self.system, self.messages)
        for tool in tools:
            tool.add_to(chat, is_deferred=tool.name in deferred)
        self.tool_choice.add_to(chat, tools)
        # Claude Code sends a level whatever the model is, so a level must not be refused.
        chat.effort_hint = self._effort() or ""
        if variables := self._template_variables():
            chat.template_kwargs_json = compact_json(variables)
        if not all(edit.changes_nothing for edit in self.context_management.edits):
            warn_once("A request has context_management edits, which are not applied.")

    def _template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self._effort():
            variables["enable_thinking"] = True
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        return variables | self.chat_template_kwargs

    def _effort(self) -> str | None:
        """A message may change the effort for the turns after it."""
        efforts = (message.output_config.effort for message in reversed(self.messages))
        return next(filter(None, efforts), self.output_config.effort)


class CountTokensRequest(PromptFields):
    # The body of a message may be sent as it is. These of its fields leave the prompt unchanged.
    ignored_fields = PromptFields.ignored_fields.union(
        SamplingFields.model_fields,
        StructuredOutputFields.model_fields,
        ("max_tokens", "stop_sequences", "stream"),
    )

    def to_proto(self) -> inference_pb2.TokenizeRequest:
        request = inference_pb2.TokenizeRequest(model=self.model)
        self.fill_chat(request.chat)
        return request


class MessagesRequest(PromptFields, SamplingFields, StructuredOutputFields):
    unsupported_fields: ClassVar[UnsupportedFields] = {
        **PromptFields.unsupported_fields,
        "logprobs": (False,),
        "top_logprobs": (0,),
        "include_reasoning": (True,),
        "parallel_tool_calls": (True,),
    }

    max_tokens: Int64
    stop_sequences: Items[str] = Field(default=[])
    stream: bool = False

    @property
    def omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def to_proto(self) -> inference_pb2.GenerateRequest:
        request = self.new_request(
            self.model,
            max_tokens=self.max_tokens,
            stop=[*self.stop_sequences, *(self.stop or ())],
            structured_output=self.structured_output(forces_call=self.tool_choice.forces_call),
        )
        # The field is required, so clients fill in what Anthropic's models allow.
        request.max_tokens_is_ceiling = True
        request.return_parts = True
        self.fill_chat(request.chat)
        if self.thinking and self.thinking.budget_tokens is not None:
            warn_once("thinking.budget_tokens is not enforced. Only max_tokens limits reasoning.")
        if self.output_config.task_budget:
            warn_once("output_config.task_budget is not enforced. Only max_tokens limits a reply.")
        return request

    def constraints(self) -> list[Constraint]:
        formats = {
            "output_config.format": self.output_config.format,
            "output_format": self.output_format,
        }
        own = [
            Constraint(field, "json_schema", given.content, is_for_text=True)
            for field, given in formats.items()
            if given
        ]
        return own + super().constraints()

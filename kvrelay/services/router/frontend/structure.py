"""Decides what a reply may contain: reasoning, tool calls and structured output.

That gives both the grammar that constrains the model, and the parsers that read what it writes.
"""

from dataclasses import dataclass, field, replace
from functools import partial

from kvrelay.config.api import RouterApiOptions
from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.conversation import Conversation
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.text import grammar, harmony
from kvrelay.text.grammar import ExpectedReasoning
from kvrelay.text.grammar_probe import CompileResult, GrammarSpec
from kvrelay.text.harmony import ExpectedMessages, HarmonyParser
from kvrelay.text.reasoning import ReasoningParser
from kvrelay.text.reply_parser import ReplyParser, Splitter
from kvrelay.text.stops import StopMatcher
from kvrelay.text.tools import addressed, forced
from kvrelay.text.tools.format import ToolFormat, ToolSchemas
from kvrelay.text.tools.parser import ToolParser

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class ReplyStructure:
    """What one request's replies may contain. The defaults describe plain text."""

    # The last grammar is the reply's. Any before it are the schemas of single tools, which let an
    # error name the tool that caused it.
    grammars: tuple[GrammarSpec, ...] = ()
    grammar_param: str = ""  # the request's field that an error in a grammar points to
    reasoning: ExpectedReasoning | None = None
    harmony_messages: ExpectedMessages | None = None  # takes the place of `reasoning` for gpt-oss
    tool_format: ToolFormat | None = None  # None if no tool may be called
    tool_schemas: ToolSchemas = field(default_factory=dict)
    parallel_tool_calls: bool = True
    past_calls: int = 0  # in the chat's history
    tool_is_named: bool = False  # the request chose the tool, and the model only writes arguments
    calls_or_answer: bool = False  # the reply is either tool calls or the structured output

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammars)

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that the parsers look for, which must not be skipped as special tokens."""
        markers: tuple[str, ...] = ()
        if self.reasoning:
            markers += (self.reasoning.format.opener, self.reasoning.format.closer)
        if self.harmony_messages:
            markers += harmony.MARKERS
        if self.tool_format:
            markers += self.tool_format.markers
        return markers

    def new_parser(self, stop_matcher: StopMatcher) -> ReplyParser | None:
        """Returns a parser for one choice, or None if the reply is plain text.

        The parser runs the client's `stop_matcher` on the answer.
        """
        calls_are_messages = self.tool_format is harmony.TOOL_FORMAT
        splitter: Splitter | None = None
        if self.harmony_messages:
            schemas = self.tool_schemas if calls_are_messages else None
            splitter = HarmonyParser(self.harmony_messages, schemas)
        elif self.reasoning:
            splitter = ReasoningParser(
                self.reasoning.format,
                opened=self.reasoning.opened,
                may_reopen=not self.has_grammar,  # A grammar lets the model reason only once.
            )
        new_tool_parser = None
        if self.tool_format and not calls_are_messages:
            new_tool_parser = partial(
                ToolParser, self.tool_format, self.tool_schemas, only_at_start=self.calls_or_answer
            )
        if splitter is None and new_tool_parser is None:
            return None
        # A grammar does not let the model end its turn inside the reasoning.
        calls_in_reasoning = self.reasoning is not None and not self.has_grammar
        return ReplyParser(
            splitter, new_tool_parser, stop_matcher, calls_in_reasoning=calls_in_reasoning
        )

    def whole_grammar(self, compiled: CompileResult, model: ServedModel) -> str:
        """Returns the grammar of the whole reply, or raises the problem that the probe found."""
        if compiled.problem:
            raise RequestError(compiled.problem, self.grammar_param)
        body = compiled.converted or self.grammars[-1].body
        added_ids = model.vocabulary.added_ids
        calls_instead = self.tool_format if self.calls_or_answer else None
        if self.harmony_messages:
            open_channel = self.harmony_messages.open_channel
            may_call = calls_instead is harmony.TOOL_FORMAT
            return grammar.assemble_harmony(body, added_ids, open_channel, may_call=may_call)
        return grammar.assemble(body, added_ids, self.reasoning, calls_instead)


def choose_structure(
    output: inference_pb2.StructuredOutput,
    conversation: Conversation | None,
    model: ServedModel,
    options: RouterApiOptions,
) -> ReplyStructure:
    structure = _chat_structure(conversation, model, options) if conversation else ReplyStructure()
    output_kind = output.WhichOneof("kind")
    forces_call = structure.has_grammar
    if forces_call and output_kind:
        message = "structured_output cannot go with a tool_choice that forces a call."
        raise RequestError(message, "tool_choice")
    output_grammar = None if forces_call else _output_grammar(output)
    if output_grammar:
        structure = replace(
            structure,
            grammars=(output_grammar,),
            grammar_param=str(output_kind),
            calls_or_answer=structure.tool_format is not None,
        )
    if structure.has_grammar and not model.info.eos_token_ids:
        raise RequestError("This model has no EOS token, with which a grammar could end.")
    return structure


def _chat_structure(
    conversation: Conversation, model: ServedModel, options: RouterApiOptions
) -> ReplyStructure:
    chat = conversation.chat
    if model.unknown_parsers:
        raise RequestError(
            f"The workers ask for the parser {model.unknown_parsers[0]}, which this router lacks. "
            "Run the same release of kvrelay in both."
        )
    structure = ReplyStructure(
        reasoning=_reasoning(conversation, model),
        harmony_messages=_harmony_messages(conversation, model),
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        past_calls=sum(len(message.tool_calls) for message in chat.messages),
    )
    if chat.tool_name or chat.tool_choice == inference_pb2.TOOL_CHOICE_REQUIRED:
        return _with_forced_call(structure, conversation)
    if conversation.tool_schemas and chat.tool_choice != inference_pb2.TOOL_CHOICE_NONE:
        return replace(
            structure,
            tool_format=_auto_tool_format(model, options),
            tool_schemas=conversation.tool_schemas,
        )
    return structure


def _reasoning(conversation: Conversation, model: ServedModel) -> ExpectedReasoning | None:
    """Returns None if the model does not reason, or if the prompt has closed the reasoning."""
    markers = model.reasoning_format
    if markers is None or model.replies_in_harmony:
        return None
    is_open = conversation.leaves_reasoning_open(markers.opener + markers.label, markers.closer)
    if is_open is False and not markers.reopener:
        return None
    return ExpectedReasoning(markers, opened=bool(is_open))


def _harmony_messages(conversation: Conversation, model: ServedModel) -> ExpectedMessages | None:
    if not model.replies_in_harmony:
        return None
    return ExpectedMessages(
        open_channel=harmony.open_channel(conversation.text),
        returns_analysis=model.reasoning_format is not None,
    )


def _with_forced_call(structure: ReplyStructure, conversation: Conversation) -> ReplyStructure:
    """Adds the grammar that makes the model call the named tool, or any tool."""
    chat = conversation.chat
    tools = {tool.name: tool for tool in chat.tools if chat.tool_name in ("", tool.name)}
    if not tools:
        wanted = f"the tool {chat.tool_name[:100]!r}" if chat.tool_name else "at least one tool"
        raise RequestError(f"This tool_choice needs {wanted} in tools.", "tool_choice")

    rules = {}
    grammars = []
    for name, tool in tools.items():
        schema = conversation.tool_schemas[name] or _NO_ARGUMENTS
        rules[name] = grammar.json_rule({**schema, "type": "object"})
        description = f"The schema of the tool {name!r}"
        grammars.append(GrammarSpec(f"start: {rules[name]}", description, strict=tool.strict))
    if chat.tool_name:
        tool_format = addressed.format_for(chat.tool_name)
    else:
        tool_format = forced.LIST_FORMAT
        body = forced.list_grammar(rules, several=structure.parallel_tool_calls)
        grammars.append(GrammarSpec(body, "The tools' schemas", strict=False))
    return replace(
        structure,
        grammars=tuple(grammars),
        grammar_param="tools",
        tool_format=tool_format,
        # The parser of a forced call needs only the names, and parsed schemas take much memory.
        tool_schemas=dict.fromkeys(conversation.tool_schemas),
        tool_is_named=bool(chat.tool_name),
    )


def _auto_tool_format(model: ServedModel, options: RouterApiOptions) -> ToolFormat:
    """Returns the format in which the model writes the calls that it chooses to make."""
    if not options.enable_auto_tool_choice:
        cause = "the server has --no-enable-auto-tool-choice"
    elif model.tool_format is None:
        cause = "no tool-call format is known for this model; --tool-call-parser names one"
    else:
        return model.tool_format
    raise RequestError(
        f'tool_choice "auto" is not available: {cause}. "required" and a named tool do work.',
        "tool_choice",
    )


def _output_grammar(output: inference_pb2.StructuredOutput) -> GrammarSpec | None:
    """Returns the grammar of the structured output, or None if the request asks for none."""
    whitespace = grammar.WHITESPACE
    if output.HasField("whitespace_pattern"):
        whitespace = output.whitespace_pattern
        limits.check_size("whitespace_pattern", len(whitespace), limits.NAME_CHARS, "characters")
    kind = output.WhichOneof("kind")
    match kind:
        case "json_object" if output.json_object:
            body = grammar.from_json({"type": "object"}, whitespace)
        case "json_schema":
            schema = limits.parse_json_object(kind, output.json_schema)
            body = grammar.from_json(schema, whitespace)
        case "regex":
            limits.check_size(kind, len(output.regex), limits.REGEX_CHARS, "characters")
            body = grammar.from_regex(output.regex)
        case "choice":
            choices = output.choice.choices
            limits.check_range(kind, len(choices), 1, limits.ALLOWED_TOKENS, "The size of choice")
            limits.check_size(kind, sum(map(len, choices)), limits.SCHEMA_CHARS, "characters")
            body = grammar.from_choices(choices)
        case "grammar":
            limits.check_size(kind, len(output.grammar), limits.GRAMMAR_CHARS, "characters")
            limits.check_size(kind, output.grammar.count("\n"), limits.GRAMMAR_LINES, "lines")
            body = output.grammar
        case _:
            return None
    return GrammarSpec(body, f"The {kind}", is_ebnf=kind == "grammar")

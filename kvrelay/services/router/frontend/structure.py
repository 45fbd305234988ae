"""What a reply must look like, and so how it is read: its grammar, reasoning and tool calls."""

from dataclasses import dataclass, field

from kvrelay.config.api import RouterApiOptions
from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.conversation import Conversation
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.text import grammar
from kvrelay.text.grammar import Thought
from kvrelay.text.grammar_probe import Candidate, Verdict
from kvrelay.text.reader import ReplyReader
from kvrelay.text.reasoning import ReasoningSplitter
from kvrelay.text.tools import forced
from kvrelay.text.tools.finder import CallFinder
from kvrelay.text.tools.format import Schemas, ToolFormat

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass
class ReplyStructure:
    grammar: str = ""  # set once the candidates have been tried
    candidates: list[Candidate] = field(default_factory=list)  # the last is the reply's
    param: str = ""  # the field that they come from
    thought: Thought | None = None
    tools: ToolFormat | None = None
    schemas: Schemas = field(default_factory=dict)
    calls_or_answer: bool = False  # the reply is the one or the other
    one_call: bool = False
    named: bool = False  # the request chose the tool

    @property
    def markers(self) -> tuple[str, ...]:
        thought = (self.thought.format.opener, self.thought.format.closer) if self.thought else ()
        return (*thought, *(self.tools.markers if self.tools else ()))

    def reader(self) -> ReplyReader | None:
        splitter = finder = None
        if self.thought:
            splitter = ReasoningSplitter(self.thought.format, opened=self.thought.opened)
        if self.tools:
            finder = CallFinder(self.tools, self.schemas, only_first=self.calls_or_answer)
        return ReplyReader(splitter, finder) if splitter or finder else None


def plan_structure(
    output: inference_pb2.StructuredOutput,
    conversation: Conversation | None,
    model: ServedModel,
    options: RouterApiOptions,
) -> ReplyStructure:
    structure = ReplyStructure()
    if conversation:
        structure.thought = _thought(conversation, model)
        structure.candidates = _plan_tools(structure, conversation, model, options)
        structure.param = "tools"
    if structure.candidates and output.WhichOneof("kind"):
        message = "structured_output cannot go with a tool_choice that forces a call."
        raise RequestError(message, "tool_choice")
    if not structure.candidates and (candidate := _output_grammar(output)):
        structure.candidates = [candidate]
        structure.param = str(output.WhichOneof("kind"))
        structure.calls_or_answer = structure.tools is not None
    if structure.candidates and not model.info.eos_token_ids:
        raise RequestError("This model has no EOS token, with which a grammar could end.")
    return structure


def whole_grammar(structure: ReplyStructure, verdict: Verdict, model: ServedModel) -> str:
    """Of the whole reply, given what the trial of the candidates found."""
    if verdict.problem:
        raise RequestError(verdict.problem, structure.param)
    body = verdict.converted or structure.candidates[-1].body
    instead = structure.tools if structure.calls_or_answer else None
    return grammar.assemble(body, model.vocabulary.added_ids, structure.thought, instead)


def _thought(conversation: Conversation, model: ServedModel) -> Thought | None:
    if (format := model.reasoning_format) is None:
        return None
    opened = conversation.opens_reasoning(format.opener, format.closer)
    return None if opened is False else Thought(format, bool(opened))


def _forces_call(chat: inference_pb2.Chat) -> bool:
    return bool(chat.tool_name) or chat.tool_choice == inference_pb2.TOOL_CHOICE_REQUIRED


def _plan_tools(
    structure: ReplyStructure,
    conversation: Conversation,
    model: ServedModel,
    options: RouterApiOptions,
) -> list[Candidate]:
    """Returns the grammars of a forced call, if there is one."""
    chat = conversation.chat
    schemas = conversation.schemas
    structure.one_call = chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls
    if not _forces_call(chat):
        structure.schemas = schemas
        if schemas and chat.tool_choice != inference_pb2.TOOL_CHOICE_NONE:
            structure.tools = _own_format(model, options)
        return []
    tools = {tool.name: tool for tool in chat.tools if chat.tool_name in ("", tool.name)}
    if not tools:
        wanted = f"the tool {chat.tool_name[:100]!r}" if chat.tool_name else "at least one tool"
        raise RequestError(f"This tool_choice needs {wanted} in tools.", "tool_choice")
    # A forced call is read without its schema, which takes many times its size once parsed.
    structure.schemas = dict.fromkeys(schemas)
    rules = {}
    candidates = []
    for name, tool in tools.items():
        rules[name] = grammar.json_rule({**(schemas[name] or _NO_ARGUMENTS), "type": "object"})
        what = f"The schema of the tool {name!r}"
        candidates.append(Candidate(f"start: {rules[name]}", what, strict=tool.strict))
    if chat.tool_name:
        structure.tools, structure.named = forced.single_format(chat.tool_name), True
        return candidates
    structure.tools = forced.LIST_FORMAT
    body = forced.list_grammar(rules, several=not structure.one_call)
    return [*candidates, Candidate(body, "The tools' schemas", strict=False)]


def _own_format(model: ServedModel, options: RouterApiOptions) -> ToolFormat:
    if model.tool_format and options.enable_auto_tool_choice:
        return model.tool_format
    cause = "the server has --no-enable-auto-tool-choice"
    if options.enable_auto_tool_choice:
        cause = "no tool-call format is known for this model; --tool-call-parser names one"
    raise RequestError(
        f'tool_choice "auto" is not available: {cause}. "required" and a named tool do work.',
        "tool_choice",
    )


def _output_grammar(output: inference_pb2.StructuredOutput) -> Candidate | None:
    space = output.whitespace_pattern if output.HasField("whitespace_pattern") else None
    limits.check_size("whitespace_pattern", len(space or ""), limits.NAME_CHARS, "characters")
    space = grammar.WHITESPACE if space is None else space
    match kind := output.WhichOneof("kind"):
        case "json_object" if output.json_object:
            body = grammar.from_json({"type": "object"}, space)
        case "json_schema":
            body = grammar.from_json(limits.json_object(kind, output.json_schema), space)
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
    return Candidate(body, f"The {kind}", is_ebnf=kind == "grammar")

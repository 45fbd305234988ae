"""The model as a router knows it. Workers supply it, so a router needs no files of its own."""

import json

from kvrelay.proto.v1 import generation_pb2, worker_pb2
from kvrelay.text import harmony, reasoning
from kvrelay.text.chat import ChatTemplate
from kvrelay.text.control_tokens import ControlTokenEscaper
from kvrelay.text.history import TemplateNeeds
from kvrelay.text.tools import registry
from kvrelay.text.vocabulary import Vocabulary


class ServedModel:
    """A model's tokenizer, chat templates, parsers and sampling defaults."""

    def __init__(
        self, description: worker_pb2.Description, files: generation_pb2.TextFiles
    ) -> None:
        self.info = description.model
        self.files = files
        self.vocabulary = Vocabulary(files.tokenizer_json)
        self.template = ChatTemplate(files.chat_template, files.special_tokens)
        self.tool_template = self.template
        if files.tool_chat_template:
            self.tool_template = ChatTemplate(files.tool_chat_template, files.special_tokens)
        self.template_defaults = json.loads(files.template_defaults_json or "{}")
        template_text = files.chat_template + files.tool_chat_template
        self.template_needs = TemplateNeeds.of(template_text)
        self.escaper = ControlTokenEscaper(self.vocabulary, template_text)
        self.tool_format = registry.FORMATS.get(self.info.tool_call_parser)
        self.reasoning_format = reasoning.FORMATS.get(self.info.reasoning_parser)
        # A worker of a later release may name a parser that this router does not have.
        parsers = (
            (self.info.tool_call_parser, self.tool_format),
            (self.info.reasoning_parser, self.reasoning_format),
        )
        self.unknown_parsers = [name for name, found in parsers if name and not found]
        self.replies_in_harmony = (
            self.tool_format is harmony.TOOL_FORMAT or self.reasoning_format is reasoning.HARMONY
        )
        self.sampling_defaults = dict(files.sampling_defaults)

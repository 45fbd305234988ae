"""A router's view of a model, without a cluster."""

import asyncio
import json

from kvrelay.config.api import RouterApiOptions
from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2
from kvrelay.services.router.frontend.input_processor import admit
from kvrelay.services.router.frontend.model import ServedModel
from support.tiny import TEMPLATE, byte_tokenizer


def served_model(template=TEMPLATE, tokenizer=None, tool_call_parser="", **defaults):
    tokenizer = tokenizer or byte_tokenizer()
    info = inference_pb2.ModelInfo(
        vocab_size=tokenizer.get_vocab_size(),
        eos_token_ids=[257],
        tool_call_parser=tool_call_parser,
    )
    files = generation_pb2.TextFiles(
        tokenizer_json=tokenizer.to_str(), chat_template=template, sampling_defaults=defaults
    )
    return ServedModel(worker_pb2.Description(model=info), files)


def admitting(model, limit=8192, **fields):
    return admit(inference_pb2.GenerateRequest(**fields), model, limit, RouterApiOptions())


def admitted(model, limit=8192, **fields):
    return asyncio.run(admitting(model, limit, **fields))


def prompt_ids(model, messages, variables=None, **chat):
    chat |= {"messages": messages, "template_kwargs_json": json.dumps(variables or {})}
    return list(admitted(model, chat=chat).prompts[0].request.prompt)

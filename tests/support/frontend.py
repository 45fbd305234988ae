"""Runs the router's input processor without a cluster."""

import asyncio
import json

from kvrelay.config.api import RouterApiOptions
from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2
from kvrelay.services.router.frontend.input_processor import process_request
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


async def check_request_async(model, max_model_len=8192, **fields):
    request = inference_pb2.GenerateRequest(**fields)
    return await process_request(request, model, max_model_len, RouterApiOptions())


def check_request(model, max_model_len=8192, **fields):
    return asyncio.run(check_request_async(model, max_model_len, **fields))


def prompt_ids(model, messages, variables=None, **chat):
    chat |= {"messages": messages, "template_kwargs_json": json.dumps(variables or {})}
    return list(check_request(model, chat=chat).worker_request(0).prompt)

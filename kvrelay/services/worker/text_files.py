"""What a worker tells routers about its model's text, so that they need no files."""

import hashlib
from pathlib import Path

from kvrelay.config.api import TextOptions
from kvrelay.models.registry import Model
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.text.assets import read_assets


def named(options: TextOptions, source: str) -> TextOptions:
    """Names the model as the user did, unless a name was given."""
    return options.with_changes(served_model_name=options.served_model_name or (source,))


def describe_text(
    model: Model, tokenizer_json: str, options: TextOptions, tokenizer_folder: Path | None = None
) -> tuple[inference_pb2.ModelInfo, generation_pb2.TextFiles]:
    assets = read_assets(
        model.folder,
        tokenizer_json,
        model.config.vocab_size,
        options,
        tokenizer_folder=tokenizer_folder,
    )
    name, *aliases = dict.fromkeys(options.served_model_name or [""])
    info = inference_pb2.ModelInfo(
        name=name,
        aliases=aliases,
        vocab_size=model.config.vocab_size,
        eos_token_ids=assets.eos_token_ids,
        model_type=assets.model_type,
        tool_call_parser=assets.tool_call_parser,
        reasoning_parser=assets.reasoning_parser,
    )
    files = generation_pb2.TextFiles(
        tokenizer_json=tokenizer_json,
        chat_template=assets.chat_template,
        special_tokens=assets.special_tokens,
        sampling_defaults=assets.sampling_defaults,
        tool_chat_template=assets.tool_chat_template,
        template_defaults_json=options.default_chat_template_kwargs,
    )
    return info, files


def settings_digest(info: inference_pb2.ModelInfo, files: generation_pb2.TextFiles) -> str:
    """Hashes both, but for the context length, which follows the size of each worker's pool."""
    settings = inference_pb2.ModelInfo()
    settings.CopyFrom(info)
    settings.ClearField("max_model_len")
    digest = hashlib.sha256(settings.SerializeToString(deterministic=True))
    digest.update(files.SerializeToString(deterministic=True))
    return digest.hexdigest()

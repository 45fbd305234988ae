"""Converts between text and tokens. It imports no torch, so that a router can use it.

At the start, a worker reads the model's files (tokenizer_files.py, assets.py).
A prompt passes through chat.py, control_tokens.py and encoder.py.
A reply passes through detokenizer.py and reply_parser.py, which runs reasoning.py or harmony.py,
then stops.py, and then tools/. grammar.py and grammar_probe.py serve structured output.
"""

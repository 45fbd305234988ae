"""Converts between text and tokens: tokenizers, chat templates, stops and parsers."""

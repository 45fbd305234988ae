"""Picks the next token from logits, under penalties, biases and grammars."""

"""Reads checkpoints of every supported format as one source of weights."""

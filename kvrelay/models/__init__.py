"""Turns a model's folder into a graph of ops and a source of weights."""

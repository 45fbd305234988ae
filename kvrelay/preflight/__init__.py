"""Finds out, before a model is loaded, whether a start can succeed."""

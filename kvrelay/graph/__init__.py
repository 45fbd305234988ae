"""Describes a model without its data: ops, their graph, cache specs and weight types."""

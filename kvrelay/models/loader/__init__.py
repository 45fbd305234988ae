"""Reads checkpoints of every supported format as one source of weights.

tensors.py reads the safetensors headers, and names.py gives each tensor the name that the graph
uses. checkpoint.py matches the tensors with the graph, and mismatches.py explains what differs.
quant_config.py reads a quantization config into the terms of scheme.py, and formats.py says how
each method packs its tensors. source.py cuts out the rows and columns that one rank needs.
"""

"""Reads checkpoints of every supported format as one source of weights.

tensors.py reads the safetensors headers, names.py gives each tensor the name that the graph uses,
and fused_experts.py finds each expert in tensors that hold many. checkpoint.py matches the tensors
with the graph, and mismatches.py explains what differs. quant_config.py reads a quantization config
into the terms of scheme.py, with the two largest methods in files of their own. formats.py and
fp4.py say how each method packs its tensors. source.py cuts out the rows and columns that one rank
needs.
"""

"""Turns a client's text into a checked request, and a reply's tokens back into text.

input_processor.py and output_processor.py are the two entry points for generation. Nothing here
knows about workers, routing or gRPC calls.
"""

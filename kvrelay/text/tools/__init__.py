"""Reads tool calls from a reply as it streams.

A reader is a generator that takes text from a Scanner (scanner.py), and is suspended whenever that
runs out. So it is written as if the whole text were there, and no cut into tokens can change what
it finds.

parser.py finds where calls may begin in the prose, and section.py reads them one by one. A model
family's ToolFormat (format.py) names its markers and reads a single call, and registry.py lists the
formats. values.py, python_values.py and tagged.py turn a call's arguments into JSON.
"""

"""Parses tool calls. A model family's format is a ToolFormat, which registry.py lists.

parser.py does the streaming for all of them, so a format parses only complete text. It parses
either a whole section of calls, or one call at a time, which separate.py drives.
"""

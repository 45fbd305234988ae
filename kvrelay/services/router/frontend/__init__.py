"""Turns text into checked requests, and tokens back into text."""

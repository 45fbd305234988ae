"""Tries native libraries in child processes, and explains their failures."""

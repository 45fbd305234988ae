"""Moves the bytes of a handoff, with NIXL over UCX."""

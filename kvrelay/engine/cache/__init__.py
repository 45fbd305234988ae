"""Keeps track of KV pages: who holds each, and which can be reused for a prefix."""

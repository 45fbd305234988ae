"""Hands KV pages from one worker to another."""

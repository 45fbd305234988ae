"""Runs the workers of `kvrelay serve` on a Ray cluster."""

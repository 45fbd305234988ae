"""Runs a scheduled batch on a back end, and samples its tokens."""

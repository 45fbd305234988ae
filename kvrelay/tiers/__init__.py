"""Keeps pages in host memory and on disk, behind the pool."""

"""Starts processes and keeps them running: the supervisor, ranks, Ray and the private Redis."""

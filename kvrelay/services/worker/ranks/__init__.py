"""Runs one worker as several processes, its ranks, for tensor and expert parallelism.

Rank 0 schedules and talks to other services. Every rank then makes the same calls on its own shard.
"""

"""Starts processes and keeps them running.

`supervisor` is the one supervisor. `checks` runs before `serve` starts anything, `allocation` gives
each worker its cores and GPUs, and `cluster` starts the services in order. `gateways` runs several
gateways on one port, `ranks` starts a worker's other ranks, and `ray/` does so on a Ray cluster.
"""

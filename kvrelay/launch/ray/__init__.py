"""Runs the workers of `kvrelay serve` on a Ray cluster.

`cluster` reserves a bundle for every rank. For each worker the supervisor then starts a `proxy` on
its own host, and the proxy starts an `actor` in each of that worker's bundles.
"""

"""Moves the bytes of a handoff, with NIXL over UCX.

A transfer is a one-sided write: the sending rank's `KvWriter` puts pages straight into the pools of
the receiving rank, whose `KvEndpoint` has only said where those are. Which pages move, and when, is
decided by `kvtransfer.sender` and `kvtransfer.receiver`. The module `endpoint` explains how a
receiver protects its pages from a writer that has stalled. On a link that `kvtransfer.staging`
serves, the same two classes write from one staging buffer into another.
"""

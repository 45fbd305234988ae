"""Connects the dispatcher to real workers, over the protocol of worker.proto."""

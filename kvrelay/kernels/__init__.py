"""The back ends that run a graph."""

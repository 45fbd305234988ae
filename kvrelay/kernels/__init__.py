"""The back ends that run a graph: reference (plain torch), cpu (C++) and cuda (Triton)."""

"""The reference back end runs a graph in plain torch, as the oracle for the others."""

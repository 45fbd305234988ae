"""`make gpu-check`: the parts of `kvrelay doctor --gpu`, and those that need the repository."""

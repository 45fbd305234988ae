"""Records the members of a cluster, and the blocks that each holds, in Redis."""

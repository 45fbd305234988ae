"""A worker that is several processes. Rank 0 decides, and every rank does the same."""

"""Records the members of a cluster, and the blocks that each worker holds, in Redis.

Each member writes its own entries with a `Publisher`, and each router keeps a copy of all entries
in a `DirectoryView`. No request ever waits for Redis.

redis-py is imported inside the functions that need it, so that a process without a Redis does not
pay for loading it.
"""

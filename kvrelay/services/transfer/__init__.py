"""The components with which a worker sends KV to other workers, receives it and fetches it."""

"""A worker: one engine that serves routers, with components that send and receive KV."""

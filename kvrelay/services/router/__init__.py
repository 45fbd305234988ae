"""The public gRPC API, and the placement of requests on workers."""

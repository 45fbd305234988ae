"""The gRPC services that a router offers to clients and gateways."""

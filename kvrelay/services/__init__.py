"""The processes of a cluster: gateways, routers and workers."""

"""The names of the services that gRPC's standard health check answers for, beside the default."""

# A liveness probe asks for this service, which serves for as long as the process answers.
ALIVE = "alive"
# A rollout waits for this service. Routers refuse a worker with new weights until enough of its
# kind are up, so a rollout that waited for their consent would never get past the first one.
LOADED = "loaded"

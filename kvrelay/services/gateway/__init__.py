"""The HTTP server, which is a client of the router.

A request passes through these files:

- listener.py accepts its connection, and connections.py reads it within limits and deadlines.
- uploads.py holds its bytes, within a memory budget (budget.py).
- auth.py gives it an id, and checks its origin (origins.py) and its key.
- app.py routes it to a protocol in apis/, which translates it for the router.
- router_access.py sends it there (upstream.py, feed.py).
- relay.py passes the router's outputs to the protocol's formatter, and writer.py sends the result.

Only apis/ knows what a protocol's bodies, events and errors look like. protocol.py is the interface
between it and the rest.
"""

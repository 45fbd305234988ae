"""The router: it checks each request, chooses its workers, and streams the reply back.

grpc/ faces clients and gateways, and workers/ faces the workers. Between them, frontend/ converts
between text and tokens, and routing/ makes every decision without doing any I/O.
"""

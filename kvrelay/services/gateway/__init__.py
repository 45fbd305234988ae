"""The OpenAI HTTP API, as a client of the router."""

"""The HTTP protocols that the gateway speaks."""

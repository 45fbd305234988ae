"""`kvrelay bench` sends load to any OpenAI-compatible server."""

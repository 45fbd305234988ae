"""Internal. Load generation against any OpenAI-compatible server."""

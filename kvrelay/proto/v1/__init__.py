"""Version 1. `inference` is the public API; `worker` is internal."""

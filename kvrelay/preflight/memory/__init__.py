"""Plans how much memory each worker needs, and sizes its pools."""

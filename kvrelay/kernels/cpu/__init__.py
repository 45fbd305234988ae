"""Internal. The native CPU back end."""

"""Internal. The processes of a cluster."""

"""Internal. Between text and tokens."""

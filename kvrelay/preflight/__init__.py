"""Internal. What is worked out before a model is loaded."""

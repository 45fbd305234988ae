"""Internal. The operations that models are made of, and the back ends that run them."""

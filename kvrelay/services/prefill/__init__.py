"""The worker role that computes prompts and sends their KV."""

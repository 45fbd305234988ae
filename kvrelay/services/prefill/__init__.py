"""The component with which a worker computes prompts for other workers, and sends their KV."""

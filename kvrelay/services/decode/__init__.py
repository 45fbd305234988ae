"""The component with which a worker receives the KV of prompts that other workers computed."""

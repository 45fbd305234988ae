"""Internal. The handoff of KV pages from a prefill worker to a decode worker."""

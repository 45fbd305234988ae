"""Internal. Scheduling, paged KV, the prefix cache and sampling."""

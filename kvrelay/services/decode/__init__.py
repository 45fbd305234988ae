"""The worker role that receives KV and generates tokens."""

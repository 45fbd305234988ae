"""Internal. Membership and block ownership in Redis."""

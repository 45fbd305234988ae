"""The size of a rank's staging buffer for KV handoffs. The memory plan reads it without torch."""

STAGING_BUFFERS = 2  # A rank sends through one, and receives through another.
STAGING_SLOTS = 16
# Each use of a slot costs four messages between the workers, so slots are large.
STAGING_SLOT_BYTES = 16 << 20
STAGING_BYTES = STAGING_SLOTS * STAGING_SLOT_BYTES

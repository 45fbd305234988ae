"""How much GPU memory a Gated DeltaNet layer takes in a step. It can be read without torch."""

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, PROMPT_CHUNK_TOKENS

_FLOAT32_BYTES = ITEM_BYTES["float32"]
_DECAYS_PER_TOKEN = 3  # from the chunk's start, the log of that, and to the chunk's end


def delta_net_scratch_bytes(node: ops.DeltaNet, item_bytes: int, *, rows: int, prompts: int) -> int:
    """Returns the most that a layer allocates besides its result.

    The step has `rows` rows, and up to `prompts` prompt segments. The replies' memory is freed
    before the prompts run.
    """
    qkv_items = rows * node.key_heads * node.channels
    reply_bytes = qkv_items * _FLOAT32_BYTES
    if prompts == 0:
        return reply_bytes

    value_heads = node.key_heads * node.value_heads_per_key
    update_items = rows * value_heads * node.value_dim
    # Each segment's last chunk may hold a single token.
    chunks = (rows + prompts * (PROMPT_CHUNK_TOKENS - 1)) // PROMPT_CHUNK_TOKENS
    state_and_transform_items = node.key_dim * node.value_dim + PROMPT_CHUNK_TOKENS**2
    decay_bytes = _DECAYS_PER_TOKEN * PROMPT_CHUNK_TOKENS * _FLOAT32_BYTES
    chunk_bytes = value_heads * (state_and_transform_items * item_bytes + decay_bytes)
    prompt_bytes = (qkv_items + update_items) * item_bytes + chunks * chunk_bytes
    return max(reply_bytes, prompt_bytes)

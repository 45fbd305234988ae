"""The gated delta rule, one sequence and one token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.kernels.reference.step import Step
from kvrelay.kernels.reference.weights import Weights

_L2_NORM_EPS = 1e-6


def delta_net(node: ops.DeltaNet, step: Step) -> Tensor:
    pages = step.caches.pages(node)
    results = []
    for segment, rows in step.segments():
        source, target = step.caches.page_table(node, segment)
        pages[target] = pages[source] if segment.start else 0
        results.append(_advance(node, step.values[node.x][rows], pages[target], step.weights))
    return torch.cat(results)


def _advance(node: ops.DeltaNet, x: Tensor, page: Tensor, weights: Weights) -> Tensor:
    """Returns one sequence's outputs, and updates `page`, which is its [key head, state]."""
    tokens = len(x)
    heads = node.key_heads
    state, conv_state = _split_page(node, page)

    value_heads = heads * node.value_heads_per_key
    widths = [heads * node.channels, value_heads * node.value_dim, value_heads, value_heads]
    qkv, gates, beta_input, decay_input = (
        part.reshape(tokens, heads, -1) for part in x.split_with_sizes(widths, dim=1)
    )
    time_step = functional.softplus(
        decay_input + weights[node.decay_bias].view(heads, node.value_heads_per_key)
    )
    decay = torch.exp(
        -weights[node.log_rate].view(heads, node.value_heads_per_key).exp() * time_step
    )

    qkv = _convolve(node, qkv, conv_state, weights)
    q, k, v = qkv.tensor_split([node.key_dim, 2 * node.key_dim], dim=-1)
    # A token's q and k are [key head, 1, key dim, 1], so that they broadcast over the state.
    q = _l2_norm(q)[:, :, None, :, None] / node.key_dim**0.5
    k = _l2_norm(k)[:, :, None, :, None]
    v = v.reshape(tokens, heads, node.value_heads_per_key, -1)

    outputs = []
    for t in range(tokens):
        state *= decay[t, :, :, None, None]
        recalled = (state * k[t]).sum(-2)
        delta = (v[t] - recalled) * beta_input[t, :, :, None].sigmoid()
        state += k[t] * delta[:, :, None]
        outputs.append((state * q[t]).sum(-2))
    normed = weights.norm(torch.stack(outputs), node.norm)
    return normed.flatten(1) * functional.silu(gates.flatten(1))


def _split_page(node: ops.DeltaNet, page: Tensor) -> tuple[Tensor, Tensor]:
    """Returns views of the recurrent state and of the convolution state.

    Their shapes are [key head, value head, key dim, value dim] and [token, key head, channel].
    """
    state = page[:, : node.recurrent_state_floats]
    state = state.view(node.key_heads, node.value_heads_per_key, node.key_dim, -1)[
        ..., : node.value_dim
    ]
    conv_state = page[:, node.recurrent_state_floats :][:, : node.conv_state_floats]
    conv_state = conv_state.view(node.key_heads, node.conv_kernel_size - 1, node.channels)
    return state, conv_state.transpose(0, 1)


def _convolve(node: ops.DeltaNet, qkv: Tensor, conv_state: Tensor, weights: Weights) -> Tensor:
    """Returns the SiLU of the causal convolution, and keeps its last inputs in `conv_state`."""
    history = torch.cat([conv_state, qkv])  # [token, key head, channel]
    conv_state.copy_(history[len(qkv) :])
    kernel = weights[node.convolution].view(node.key_heads, node.channels, node.conv_kernel_size)
    windows = history.unfold(0, node.conv_kernel_size, 1)
    return functional.silu((windows * kernel).sum(-1))


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _L2_NORM_EPS)

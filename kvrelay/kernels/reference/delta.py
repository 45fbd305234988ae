"""The gated delta rule for one sequence, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import padded
from kvrelay.kernels.reference.weights import Weights


def delta_net(node: ops.DeltaNet, x: Tensor, page: Tensor, weights: Weights) -> Tensor:
    """Updates `page`, which is this layer's [key head, state]."""
    tokens, heads, fan, key_dim = len(x), node.key_heads, node.fan, node.key_dim
    state_floats = fan * key_dim * padded(node.value_dim)
    state = page[:, :state_floats].view(heads, fan, key_dim, -1)[..., : node.value_dim]
    earlier = page[:, state_floats:][:, : (node.conv_kernel_size - 1) * node.channels]
    earlier = earlier.view(heads, node.conv_kernel_size - 1, node.channels).transpose(0, 1)

    x, rates = x.tensor_split([-2 * heads * fan], dim=1)
    x, gates = x.reshape(tokens, heads, -1).tensor_split([node.channels], dim=-1)
    strength, decay = rates.reshape(tokens, heads, 2, fan).unbind(2)
    decay = functional.softplus(decay + weights[node.decay_bias].view(heads, fan))
    decay = torch.exp(-weights[node.log_rate].view(heads, fan).exp() * decay)

    x = torch.cat([earlier, x])  # [token, key head, channel]
    earlier.copy_(x[tokens:])
    conv_kernel_size = weights[node.convolution].view(heads, node.channels, node.conv_kernel_size)
    x = functional.silu((x.unfold(0, node.conv_kernel_size, 1) * conv_kernel_size).sum(-1))
    q, k, v = x.tensor_split([key_dim, 2 * key_dim], dim=-1)
    q, k = (part * torch.rsqrt(part.square().sum(-1, keepdim=True) + 1e-6) for part in (q, k))
    q, k = q[:, :, None, :, None] / key_dim**0.5, k[:, :, None, :, None]
    v = v.reshape(tokens, heads, fan, -1)

    outputs = []
    for t in range(tokens):
        state *= decay[t, :, :, None, None]
        surprise = (v[t] - (state * k[t]).sum(-2)) * strength[t, :, :, None].sigmoid()
        state += k[t] * surprise[:, :, None]
        outputs.append((state * q[t]).sum(-2))
    return weights.norm(torch.stack(outputs), node.norm).flatten(1) * functional.silu(
        gates.flatten(1)
    )

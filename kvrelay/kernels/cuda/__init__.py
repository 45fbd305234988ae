"""Runs a model's graph on an NVIDIA GPU, with Triton kernels and cuBLAS.

`backend` runs a step, and `layers` says what runs each op. Only `gpus`, `sizes` and
`supported_ops` can be imported without torch.

The kernels share these conventions:

- A row is one token of the step. A decode is a segment of one token, and a prefill is a longer one.
- Upper-case parameters are compile-time constants. `X_BLOCK` is the power of two that a program
  works in, and what lies beyond the real size is masked off.
- Tensors are contiguous unless a stride is given, and strides count elements.
- `positions`, `table_starts`, `tables` and `segments` come from the `DeviceBatch`.
- Passing None for an optional tensor compiles the code that uses it away.
"""

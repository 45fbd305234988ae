"""Runs a model's graph on an NVIDIA GPU, with Triton kernels.

`backend` runs a step, and `layers` says what runs each op. The planner imports `gpus`,
`supported_ops` and the modules of sizes, so those need no torch.

The kernels share these conventions:

- A row is one token of the step, and a segment is one sequence's rows.
- A prompt's rows take the prefill kernels and a reply's the decode kernels, however many they are.
- Triton reads a kernel's annotations as its own, so kernels have none but `tl.constexpr`.
- Upper-case parameters are compile-time constants. `X_BLOCK` is the power of two that a program
  works in, and what lies beyond the real size is masked off.
- Tensors are contiguous unless a stride is given, and strides count elements.
- `positions`, `table_starts`, `tables` and `segments` come from the `DeviceBatch`.
- Passing None for an optional tensor compiles the code that uses it away.
"""

"""The native CPU back end, whose kernels are the C++ in csrc/."""

"""A kvrelay whose back end only waits. `python -m benchmarks.waiting` takes kvrelay's arguments.

The scheduler, the runner, the input buffers and the sampler's host code are the real ones. Kernel
launches do nothing, each step takes 13 ms on a simulated stream, and tokens come from a script.
"""

"""Plans which workers fit in memory, and how large their cache pools can be.

footprint.py sizes a model's weights and activations, and pools.py a worker with its pools. plan.py
places the workers on the devices that hardware.py describes. advice.py searches for flags that make
a plan fit.
"""

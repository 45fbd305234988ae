"""The CUDA back end. Only `gpus` and `sizes` can be imported without torch."""

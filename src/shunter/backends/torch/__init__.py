"""Plans on PyTorch: `cuda` runs them on Triton kernels, and `plain` on the processor.

Only `cuda` and what it imports need Triton.
"""

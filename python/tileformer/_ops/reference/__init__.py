"""The kernels' mathematics on PyTorch's operators, with the kernels' own dropout masks.

A backward comes here when the kernels cannot take it: under `create_graph=True`, for a gradient
that is batched or otherwise not a plain tensor, and under a mode that the forward did not have.
"""

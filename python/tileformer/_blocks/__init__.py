"""A layer as data: its description, what that means, and running it on the kernels."""

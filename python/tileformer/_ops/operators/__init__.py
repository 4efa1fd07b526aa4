"""The extension's functions as `torch.ops.tileformer`, for torch.compile and torch.export.

An eager call does not pass through these, since the dispatcher would cost it tens of microseconds.
"""

"""The subclasses of `torch.nn`'s modules."""

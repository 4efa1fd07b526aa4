"""Looking for calls that are slower than stock PyTorch's."""

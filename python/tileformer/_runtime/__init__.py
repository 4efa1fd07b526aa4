"""Loading the extension, and asking PyTorch about its state, by private names where need be."""

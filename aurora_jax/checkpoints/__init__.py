"""Model folders in Orbax, and the way to and from PyTorch's files and names."""

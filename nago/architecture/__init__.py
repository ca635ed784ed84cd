"""One network as plain data, and all that follows from the data alone. Only `modules` and `measuring` load PyTorch."""

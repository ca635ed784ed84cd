"""The training loop, stored runs and evaluation. Only `spec` and `run` load without PyTorch."""

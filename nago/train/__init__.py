"""One training and its stored run. `run`, `spec` and `inheritance` load without PyTorch."""

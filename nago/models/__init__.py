"""What is trained, and the modules that it is built of. Only `spec` loads without PyTorch."""

"""The recipe, the training loop, stored runs and evaluation. Only `settings` and `run` load without torch."""

"""Graph models, the three-level generator, and generators from plug-ins. None of them loads PyTorch."""

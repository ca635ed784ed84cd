"""What studies found, as a page, figures and tables."""

"""What studies and runs found, as a page, figures and tables. It draws, and decides nothing."""

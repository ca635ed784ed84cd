"""Several studies and runs as one piece of work: `auto` and `fit_many`."""

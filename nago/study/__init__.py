"""A search: starting and resuming it, its stored trials, and what they show."""

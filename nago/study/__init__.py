"""A study as it is stored, and what is read from it."""

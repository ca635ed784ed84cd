"""Start, resume and plan a search."""

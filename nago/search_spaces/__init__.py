"""What a search may choose. Only `domain` and `networks` need ConfigSpace, so reading a study does not load it."""

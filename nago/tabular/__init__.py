"""Tasks that look their results up in a CSV file."""

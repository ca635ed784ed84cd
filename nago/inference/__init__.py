"""Use a network once it exists: score it, predict with it, export it and time it."""

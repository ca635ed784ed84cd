"""Use a network once it exists: export it, time it, and count its costs."""

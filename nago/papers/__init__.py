"""Published methods and benchmarks. `methods.registry` names them, and no other package imports them."""

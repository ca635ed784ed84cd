"""Search among single networks: arch2vec, Delta-NAS, edits and zero-cost proxies."""

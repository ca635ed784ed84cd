"""Data sets, their splits, and the cache of decoded images. Only `batches` and `augment` need PyTorch."""

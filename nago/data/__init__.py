"""Data sets, their splits and the cache of decoded images. Only `batches` and `augment` need torch."""

from nago.data.dataset import DataInfo, Dataset, Split
from nago.data.sources import BUILT_IN, describe_dataset, load_dataset, locate

__all__ = ["BUILT_IN", "DataInfo", "Dataset", "Split", "describe_dataset", "load_dataset", "locate"]

"""Data sets, their splits and the cache of decoded images. Only `batches` and `augment` need torch."""

from nago.data.dataset import DataInfo, Dataset
from nago.data.listing import DATA_VERSION
from nago.data.published import BUILT_IN
from nago.data.sources import check_dataset, describe_dataset, load_dataset, locate
from nago.data.split import Split

__all__ = [
    "BUILT_IN",
    "DATA_VERSION",
    "DataInfo",
    "Dataset",
    "Split",
    "check_dataset",
    "describe_dataset",
    "load_dataset",
    "locate",
]

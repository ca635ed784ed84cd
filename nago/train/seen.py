"""The inputs that a network and its ancestors have seen, which no score may count. Each takes eight bytes."""

import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from nago import files
from nago.data import Dataset, Split
from nago.data.keys import UNKNOWN
from nago.errors import ConfigError, printable

VERSION = 1


def _keys(split: Split | None) -> np.ndarray:
    return split.keys if split else np.empty(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Seen:
    """The keys of the inputs that it `trained` on, and of those that it was `validated` on, and so was chosen by."""

    trained: np.ndarray = field(default_factory=lambda: _keys(None))
    validated: np.ndarray = field(default_factory=lambda: _keys(None))

    @classmethod
    def of(cls, data: Dataset) -> Self | None:
        """For a training on `data`. None if their content is unknown, as that of stored work's streamed files is.

        Published sets and stored work keep their test splits whole, even where those repeat a training image.
        """
        if UNKNOWN in data.train.keys:
            return None
        trained, validated = (np.setdiff1d(_keys(part), _keys(data.test)) for part in (data.train, data.validation))
        return cls(trained, validated)

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(np.union1d(self.trained, other.trained), np.union1d(self.validated, other.validated))

    def unseen(self, split: Split, source: str) -> Split:
        """The rest of a test split of the data set `source`. Raises ConfigError if nothing is left."""
        is_seen = np.isin(split.keys, self.trained) | np.isin(split.keys, self.validated)
        if is_seen.all():
            raise ConfigError(
                f"The network has trained or validated on all {len(split):,} inputs that {printable(source)} has to "
                "score it on, so a score would say nothing. Give data with inputs that it has never seen."
            )
        return split.pick(~is_seen) if is_seen.any() else split

    def save(self, path: Path) -> None:
        content = io.BytesIO()
        np.savez(content, **files.stamp("seen", VERSION), trained=self.trained, validated=self.validated)
        files.write_bytes(path, content.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        try:
            with np.load(path) as stored:
                files.unstamp({key: stored[key].item() for key in ("format", "version")}, "seen", VERSION, path)
                return cls(stored["trained"], stored["validated"])
        except ConfigError:
            raise
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ConfigError(f"{path} is damaged ({error}). Restore it from a copy.") from error

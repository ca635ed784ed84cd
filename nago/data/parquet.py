"""Read images and their targets from parquet files, as Hugging Face stores them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nago import memory
from nago.csv_files import MAX_ROWS, Sheet
from nago.data.label_files import Table, find_columns
from nago.data.names import listed, split_role
from nago.errors import ConfigError, printable
from nago.settings import FileSettings
from nago.targets.names import distinct

MAX_BYTES = 2**35
_BATCH_ROWS = 64


def _shards(path: Path) -> dict[Path, str | None]:
    """Each file with the split that its name or its folder's speaks of. A file that is given alone has none."""
    if path.is_file():
        return {path: None}
    shards = sorted([*path.glob("[!.]*.parquet"), *path.glob("[!.]*/[!.]*.parquet")])
    roles = {
        shard: split_role(shard.stem)[0] or (split_role(shard.parent.name)[0] if shard.parent != path else None)
        for shard in shards
    }
    if any(roles.values()) and (unnamed := [shard.name for shard, role in roles.items() if not role]):
        raise ConfigError(f"In {printable(path)}, {listed(unnamed)} belong to no split. Name them train, val or test.")
    homes = defaultdict(set)
    for shard, role in roles.items():
        homes[role].add(shard.parent.name)
    if twice := [sorted(names) for names in homes.values() if len(names) > 1]:
        raise ConfigError(f"{printable(path)} may hold several data sets, in {listed(twice[0])}. Give one folder.")
    return roles


def _class_names(schema: Any, column: str) -> list[str]:
    """Those that a ClassLabel's numbers stand for, also within a list."""
    noted = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = noted.get("info", {}).get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return distinct(feature.get("names", ()))


def _cell(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, list):
        return tuple(str(_cell(entry)) for entry in value)
    return "" if value is None else str(value)


def _is_plain(kind: Any) -> bool:
    """Whether a column has one number or name a row, and so may name groups."""
    from pyarrow import types

    tests = types.is_integer, types.is_floating, types.is_string, types.is_large_string, types.is_dictionary
    return any(test(kind) for test in tests)


def _floats(schema: Any, columns: list[str]) -> type | None:
    """The narrowest type of floats among these columns and their lists, if it is narrower than float64."""
    kinds = {str(getattr(kind, "value_type", kind)) for kind in (schema.field(column).type for column in columns)}
    return np.float16 if "halffloat" in kinds else np.float32 if "float" in kinds else None


def _rows(file: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(_BATCH_ROWS, columns=columns):
        yield from batch.to_pylist()


def read_parquet(path: Path, settings: FileSettings, has_targets: bool) -> Table:
    """The cells as text, and the images' bytes, which stay in memory."""
    import pyarrow
    from pyarrow import parquet

    room = min(MAX_BYTES, memory.free_bytes() // 2)
    shards = _shards(path)
    folder = path if path.is_dir() else path.parent
    cells: list[list[Any]] = []
    places = []
    packed: dict[str, bytes] = {}
    class_names = []
    shard = next(iter(shards))
    try:
        schema = parquet.read_schema(shard)
        columns = find_columns(path, schema.names, settings, has_targets)
        others = [one.name for one in schema if has_targets and _is_plain(one.type) and one.name not in columns.used]
        read = [*columns.used, *others]
        has_split = columns.split or not any(shards.values())
        for shard, role in shards.items():
            shown = shard.relative_to(folder)
            with parquet.ParquetFile(shard) as file:
                if len(cells) + file.metadata.num_rows > MAX_ROWS:
                    raise ValueError(f"there are more than {MAX_ROWS:,} rows")
                class_names.append(_class_names(file.schema_arrow, (columns.labels or [""])[0]))
                for index, row in enumerate(_rows(file, read)):
                    places.append(f"{index} of {shown}" if shard != path else str(index))
                    image = row[columns.path]
                    if isinstance(image, dict | bytes):
                        stored = image if isinstance(image, dict) else {"bytes": image}
                        row[columns.path] = stored.get("path")
                        if (content := stored.get("bytes")) is not None:
                            name = printable(stored.get("path") or "").replace("\n", " ")
                            row[columns.path] = f"{name} ({shown}, row {index:07})".strip()
                            packed[row[columns.path]] = content
                            if (room := room - len(content)) < 0:
                                raise ValueError(f"its images pass {MAX_BYTES // 2**30} GiB or half the free memory")
                    cells.append([_cell(row.get(column)) for column in read] + [role or ""])
    except ConfigError:
        raise
    except (OSError, ValueError, LookupError, AttributeError, pyarrow.ArrowException) as error:
        cause = f"{shard} cannot be read as parquet: {str(error).rstrip('.')}"
        raise ConfigError(printable(f"{cause}. Download it again, or save its images as files.")) from error
    if not cells or any(names != class_names[0] for names in class_names):
        raise ConfigError(f"{printable(path)} must have rows, and the same classes in all its files.")
    indices = {column: index for index, column in enumerate(read)}
    if not has_split:
        columns = columns._replace(split="the file's split")
        indices["the file's split"] = len(indices)
    grid = np.fromiter((cell for row in cells for cell in row), object).reshape(len(cells), -1)  # Lists stay cells.
    sheet = Sheet(path, ",", indices, grid, np.array(places, object))
    return Table(sheet, columns, packed, class_names[0], _floats(schema, columns.labels))

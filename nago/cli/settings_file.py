"""Read a YAML file of settings. Its values stay text, so that YAML's own guesses at types change nothing."""

from typing import Any

import yaml

from nago.core import files, values
from nago.core.errors import ConfigError, show
from nago.settings.schema import Schema

MAX_BYTES = 2**18
MAX_DEPTH = 20
MAX_VALUES = 20_000
"""With every alias counted as what it stands for."""
_RESOLVED = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [entry for entry in entries if entry[0] in _RESOLVED]
        for start, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep, at line {self.line + 1}")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if node not in self._sizes:
            self._sizes[node] = 1 + sum(self._sizes.get(child, MAX_VALUES) for child in _children(node))
        if self._sizes[node] > MAX_VALUES or node is parent:
            raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} gives {show(key.value)} a second time")
                seen.add(key.value)
        return node


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


def read_settings(file: str, schema: Schema) -> dict[str, Any]:
    path = values.path("config", file)
    content = files.read_bytes(path, MAX_BYTES)
    try:
        settings = yaml.load(content, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).replace('in "<byte string>", ', "at ")
        remedy = "Replace its no-break spaces by plain ones." if _NO_BREAK_SPACE in content else "Repair the file."
        raise ConfigError(f"{path} cannot be read as YAML in UTF-8: {reason}\n{remedy}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold lines such as 'trials: 100', but holds {show(settings)}.")
    try:
        return schema.named(settings)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None

"""Write the page of benchmarks from experiments/results, so that its figures cannot drift from what was measured."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

DOCS = Path(__file__).parent
SECTIONS = DOCS / "benchmark_sections"
RESULTS = DOCS.parent / "experiments" / "results"


def result(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def fixed(number: float, digits: int = 1) -> str:
    return f"{number:,.{digits}f}"


def with_deviation(found: Mapping[str, float], digits: int = 1) -> str:
    return f"{fixed(found['mean'], digits)} ± {fixed(found['std'], digits)}"


def with_standard_error(found: Mapping[str, float], digits: int = 2) -> str:
    return f"{fixed(found['mean'], digits)} ± {fixed(found['sem'], digits)}"


def with_interval(found: Mapping[str, float], digits: int = 1) -> str:
    return f"{fixed(found['estimate'], digits)} ({fixed(found['low'], digits)} to {fixed(found['high'], digits)})"


def section(name: str) -> str:
    """One Jinja template of SECTIONS, filled in. `result(name)` reads a file of results."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(SECTIONS), undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"fixed": fixed, "sd": with_deviation, "se": with_standard_error, "interval": with_interval}
    return templates.get_template(name).render(result=result).strip()


def page() -> str:
    return "\n\n".join(section(path.name) for path in sorted(SECTIONS.glob("*.md.j2"))) + "\n"

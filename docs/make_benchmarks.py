"""Write the page of benchmarks from experiments/results, so that its figures cannot drift from what was measured."""

import json
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from scipy import stats

DOCS = Path(__file__).parent
SECTIONS = DOCS / "benchmark_sections"
RESULTS = DOCS.parent / "experiments" / "results"
README = DOCS.parent / "README.md"
HEADLINE = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.S)


def result(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def is_recorded(name: str) -> bool:
    return (RESULTS / f"{name}.json").exists()


def fixed(number: float, digits: int = 1) -> str:
    return f"{number:,.{digits}f}"


def with_deviation(found: Mapping[str, float], digits: int = 1) -> str:
    return f"{fixed(found['mean'], digits)} ± {fixed(found['std'], digits)}"


def with_standard_error(found: Mapping[str, float], digits: int = 2) -> str:
    return f"{fixed(found['mean'], digits)} ± {fixed(found['sem'], digits)}"


def with_interval(found: Mapping[str, float], digits: int = 1) -> str:
    return f"{fixed(found['estimate'], digits)} ({fixed(found['low'], digits)} to {fixed(found['high'], digits)})"


def in_percent(found: Mapping[str, float]) -> dict[str, float]:
    return {key: value if key == "count" else 100 * value for key, value in found.items() if key != "runs"}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values), "count": len(values)}


def lead(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    """The difference of two means, with Welch's 95% interval."""
    variances = [one["std"] ** 2 / one["count"] for one in (first, second)]
    weights = variances[0] ** 2 / (first["count"] - 1) + variances[1] ** 2 / (second["count"] - 1)
    margin = stats.t.ppf(0.975, sum(variances) ** 2 / weights) * math.sqrt(sum(variances))
    estimate = first["mean"] - second["mean"]
    return {"estimate": estimate, "low": estimate - margin, "high": estimate + margin}


def tested(run: Mapping[str, float]) -> str:
    """One run's accuracy, with the standard error that its test split causes."""
    share = run["test_accuracy"]
    return f"{fixed(100 * share)} ± {fixed(100 * math.sqrt(share * (1 - share) / run['test_images']))}"


def _rival(name: str, arm: str) -> dict[str, Any]:
    """The `best` mean accuracy among its `lengths`."""
    runs = result(f"race_rivals_{name}")
    runs |= {"finetune 150": result(f"pretrained_{name}")["rival"]}
    own = {int(key.split()[1]): found for key, found in runs.items() if key.startswith(arm)}
    means = (statistics.fmean(run["test_accuracy"] for run in found) for found in own.values())
    return {"best": max(means), "lengths": sorted(own)}


def races(names: Iterable[str]) -> dict[str, Any]:
    """For each set, `auto`'s first run, its two `rivals`, and the `gain`: the share of their error that it saves."""
    rows = {}
    for name in names:
        run, rivals = result(f"race_{name}")["runs"][0], [_rival(name, arm) for arm in ("finetune", "by-hand")]
        ratio = (1 - run["test_accuracy"]) / (1 - max(rival["best"] for rival in rivals))
        rows[name] = {"auto": run, "rivals": rivals, "gain": 1 - ratio}
    return {"rows": rows, "gain": 1 - statistics.geometric_mean(1 - row["gain"] for row in rows.values())}


def scientific(number: float) -> str:
    mantissa, exponent = f"{number:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def hardware(found: Mapping[str, Any]) -> str:
    """What a result was measured on."""
    machine = found["machine"]
    threads = "1 thread" if machine["threads"] == 1 else f"{machine['threads']} threads"
    return f"{threads}, {machine['cpu']} {'with' if machine['bfloat16_units'] else 'without'} bfloat16"


def section(name: str) -> str:
    """One Jinja template of SECTIONS, filled in. `result(name)` reads a file of results."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(SECTIONS), undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"fixed": fixed, "sd": with_deviation, "se": with_standard_error, "interval": with_interval}
    templates.filters |= {"percent": in_percent, "spread": spread, "scientific": scientific, "hardware": hardware}
    templates.filters |= {"tested": tested}
    return templates.get_template(name).render(result=result, is_recorded=is_recorded, lead=lead, races=races).strip()


def page() -> str:
    sections = [section(path.name) for path in sorted(SECTIONS.glob("[0-9]*.md.j2"))]
    return "\n\n".join(filter(None, sections)) + "\n"


def readme() -> str:
    """The README, with its headline figures as they are now."""
    return HEADLINE.sub(lambda _: f"\n{section('headline.md.j2')}\n\n", README.read_text())


FILES = {DOCS / "benchmarks.md": page, README: readme}

if __name__ == "__main__":
    for path, content in FILES.items():
        path.write_text(content())

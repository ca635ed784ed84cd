"""Write the benchmarks and the claims from experiments/results, so that their figures cannot drift."""

import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from scipy import stats

DOCS = Path(__file__).parent
SECTIONS = DOCS / "benchmark_sections"
RESULTS = DOCS.parent / "experiments" / "results"
README = DOCS.parent / "README.md"
SETS = {"cifar10": "CIFAR-10", "flowers": "Flowers102", "eurosat": "EuroSAT", "signs": "Traffic signs"}
USEFUL = ("training", "scoring", "maps")
HEADLINE = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.S)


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


def in_percent(found: Mapping[str, float]) -> dict[str, float]:
    return {key: value if key == "count" else 100 * value for key, value in found.items() if key != "runs"}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values), "count": len(values)}


def tested(run: Mapping[str, float]) -> str:
    """One run's accuracy, with the standard error that its test split causes."""
    share = run["test_accuracy"]
    return f"{fixed(100 * share)} ± {fixed(100 * math.sqrt(share * (1 - share) / run['test_images']))}"


def _rival(name: str, arm: str) -> dict[str, Any]:
    """The `best` mean accuracy among its `lengths`."""
    runs = result(f"race_rivals_{name}")
    own = {int(key.split()[1]): found for key, found in runs.items() if key.startswith(arm)}
    means = (statistics.fmean(run["test_accuracy"] for run in found) for found in own.values())
    return {"best": max(means), "lengths": sorted(own)}


def races(seeds: int | None = None) -> dict[str, Any]:
    """For each set, the first runs of `auto`, its two `rivals`, and the `gain`: the share of error that it saves."""
    rows, useful = [], []
    for name, title in SETS.items():
        runs, rivals = result(f"race_{name}")["runs"][:seeds], [_rival(name, arm) for arm in ("finetune", "by-hand")]
        own = spread([run["test_accuracy"] for run in runs])
        gain = 1 - (1 - own["mean"]) / (1 - max(rival["best"] for rival in rivals))
        families = sorted({run["family"] for run in runs})
        rows.append({"title": title, "auto": own, "families": families, "rivals": rivals, "gain": gain})
        useful += [sum(run["spent"].get(part, 0) for part in USEFUL) / run["seconds"] for run in runs if "spent" in run]
    gain = 1 - statistics.geometric_mean(1 - row["gain"] for row in rows)
    return {"rows": rows, "gain": gain, "useful": spread(useful)}


def leads(rows: Sequence[Mapping[str, Any]]) -> list[float]:
    """Of the recipe `fast` over `paper`."""
    return [row["fast"]["mean"] - row["paper"]["mean"] for row in rows]


def contrast(ablation: str, first: Sequence[str], second: Sequence[str]) -> dict[str, float]:
    """The mean accuracy of the `first` arms less that of the `second`, with Student's interval over the seeds."""
    arms = result(f"ablations_{ablation}")

    def by_seed(names: Sequence[str]) -> list[float]:
        seeds = zip(*(arms[name] for name in names), strict=True)
        return [statistics.fmean(run["accuracy"] for run in runs) for runs in seeds]

    ours, theirs = by_seed(first), by_seed(second)
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    return {"estimate": statistics.fmean(ours) - statistics.fmean(theirs), "low": low, "high": high}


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
    templates.filters |= {"tested": tested, "result": result}
    return (
        templates.get_template(name)
        .render(result=result, leads=leads, races=races, contrast=contrast, SETS=SETS)
        .strip()
    )


def page() -> str:
    sections = [section(path.name) for path in sorted(SECTIONS.glob("[0-9]*.md.j2"))]
    return "\n\n".join(filter(None, sections)) + "\n"


def readme() -> str:
    """The README, with its headline figures as they are now."""
    return HEADLINE.sub(lambda _: f"\n{section('headline.md.j2')}\n\n", README.read_text())


def claims() -> str:
    return section("claims.md.j2") + "\n"


FILES = {DOCS / "benchmarks.md": page, DOCS / "claims.md": claims, README: readme}

if __name__ == "__main__":
    for path, content in FILES.items():
        path.write_text(content())

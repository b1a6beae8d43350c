"""Turns measurements into tables, a CSV file and a plot."""

import csv
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

from contenders import BASELINE, INVARIANT, OURS, READ

FLOOR = "floor"
BEST = "best peer"


@dataclasses.dataclass
class Row:
    """One shape at one M. A contender that failed there has no time."""

    scheme: str
    mode: str
    m: int
    n: int
    k: int
    microseconds: dict[str, float]
    share_of_bound: dict[str, float]
    scratch_bytes: int

    @property
    def title(self) -> str:
        return f"{self.scheme}, {self.mode}"

    def time(self, name: str) -> float | None:
        if name != BEST:
            return self.microseconds.get(name)
        return min((t for n, t in self.microseconds.items() if is_peer(n)), default=None)

    def speedup(self, name: str) -> float | None:
        theirs, ours = self.time(name), self.time(OURS)
        return theirs / ours if theirs and ours else None


def is_peer(name: str) -> bool:
    return not name.startswith(OURS) and name not in (BASELINE, READ, FLOOR)


def names_in(rows: list[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.microseconds)
    return sorted(names, key=lambda name: name == FLOOR)


def grouped(rows: list[Row], field: str) -> dict[object, list[Row]]:
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault(getattr(row, field), []).append(row)
    return groups


def print_table(header: list[str], lines: Iterable[list[str]]) -> None:
    """Aligned, and valid Markdown."""
    table = [header, *lines]
    widths = [max(3, *(len(line[column]) for line in table)) for column in range(len(header))]
    table.insert(1, ["-" * (width - 1) + ":" for width in widths])
    for line in table:
        print("|", " | ".join(map(str.rjust, line, widths)), "|")
    print(flush=True)


def mean_cell(values: list[float | None], digits: int) -> str:
    """A geometric mean, which says so if it covers only some of the shapes."""
    present = [value for value in values if value is not None]
    if not present:
        return "-"
    coverage = "" if len(present) == len(values) else f" ({len(present)}/{len(values)})"
    return f"{geometric_mean(present):.{digits}f}{coverage}"


def worst_cell(rows: list[Row], rival: str) -> str:
    ranked = [(speedup, row.n, row.k) for row in rows if (speedup := row.speedup(rival))]
    return "{:.2f} at {}x{}".format(*min(ranked)) if ranked else "-"


def print_shapes(rows: list[Row]) -> None:
    names = names_in(rows)
    rival = BEST if any(map(is_peer, names)) else BASELINE
    print(f"{rows[0].title}: microseconds per call\n")
    print_table(
        ["M", "N", "K", *names, f"vs {rival}"],
        (
            [str(row.m), str(row.n), str(row.k)]
            + [mean_cell([row.time(name)], 1) for name in names]
            + [mean_cell([row.speedup(rival)], 2)]
            for row in sorted(rows, key=lambda row: row.m)
        ),
    )


def print_summary(rows: list[Row]) -> None:
    names, by_m = names_in(rows), grouped(rows, "m")
    print(f"{rows[0].title}: geometric mean of microseconds per call\n")
    print_table(
        ["M", *names],
        (
            [str(m), *(mean_cell([row.time(name) for row in group], 1) for name in names)]
            for m, group in by_m.items()
        ),
    )
    peers = [name for name in names if is_peer(name)]
    rivals = [BEST] * (len(peers) > 1) + peers
    rivals += [name for name in names if name not in (OURS, *peers)]
    if rivals:
        print(f"{rows[0].title}: geometric mean of their time over ours\n")
        print_table(
            ["M", *rivals, f"worst against {rivals[0]}"],
            (
                [str(m)]
                + [mean_cell([row.speedup(name) for row in group], 2) for name in rivals]
                + [worst_cell(group, rivals[0])]
                for m, group in by_m.items()
            ),
        )
    if INVARIANT in names:
        worst = max(rows, key=lambda row: row.speedup(INVARIANT) or 0)
        ratio = mean_cell([worst.speedup(INVARIANT)], 2)
        print(f"{INVARIANT}: at most {ratio} of our time, at {worst.m}x{worst.n}x{worst.k}\n")
    share = max(row.share_of_bound.get(OURS, 0) for row in rows)
    scratch = max(row.scratch_bytes for row in rows) / 1e6
    print(f"Ours: at most {share:.2f} of the error bound, and {scratch:.1f} MB beyond the output\n")


def write_csv(rows: list[Row], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["scheme", "mode", "M", "N", "K", "contender", "us", "share_of_bound"])
        for row in rows:
            for name, time in row.microseconds.items():
                share = "" if name == FLOOR else f"{row.share_of_bound[name]:.3f}"
                shape = [row.m, row.n, row.k]
                writer.writerow([row.scheme, row.mode, *shape, name, f"{time:.3f}", share])


def write_plot(rows: list[Row], path: Path, hardware: str) -> None:
    """For each scheme and mode: the mean time at each M, and the same relative to ours."""
    from matplotlib.figure import Figure  # slow to import, and only the plot needs it

    panels = grouped(rows, "title")
    figure = Figure(figsize=(11, 3.8 * len(panels)), layout="constrained")
    figure.suptitle(f"{hardware}: geometric mean over the shapes")
    grid = figure.subplots(len(panels), 2, squeeze=False)
    for (title, panel), (absolute, relative) in zip(panels.items(), grid, strict=True):
        by_m = grouped(panel, "m")
        for name in names_in(panel):
            style = {"label": name, "marker": "o", "linewidth": 2.5 if name == OURS else 1.2}
            if name == FLOOR:
                style |= {"color": "grey", "linestyle": "--", "marker": ""}
            for axes, value in ((absolute, Row.time), (relative, Row.speedup)):
                values = {m: [value(row, name) for row in group] for m, group in by_m.items()}
                means = {m: geometric_mean(v) for m, v in sorted(values.items()) if all(v)}
                axes.plot(list(means), list(means.values()), **style)
        absolute.set(title=title, yscale="log", ylabel="microseconds per call")
        relative.set(title="above 1 is slower than torch_ck", ylabel="time over ours")
        for axes in (absolute, relative):
            axes.set(xscale="log", xlabel="M")
            axes.set_xticks(list(by_m), map(str, by_m))
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
        absolute.legend()
    figure.savefig(path, dpi=110)

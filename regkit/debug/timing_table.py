"""Sums up the spans of an attempt, in memory that does not grow with their number."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from regkit.runs.text import table

_BINS_PER_DOUBLING = 32


@dataclass
class Tally:
    seconds: float = 0.0
    bins: Counter[int] = field(default_factory=Counter)

    def add(self, seconds: float) -> None:
        self.seconds += seconds
        self.bins[round(math.log2(max(seconds, 1e-9)) * _BINS_PER_DOUBLING)] += 1

    @property
    def mean(self) -> float:
        return self.seconds / self.bins.total()

    def quantile(self, share: float) -> float:
        """Within about 1%."""
        left = math.ceil(share * self.bins.total())
        for number, count in sorted(self.bins.items()):
            if (left := left - count) <= 0:
                return float(2 ** (number / _BINS_PER_DOUBLING))
        return math.nan


def summarise(per_rank: list[dict[str, Tally]]) -> list[dict[str, Any]]:
    rows = []
    for name in dict.fromkeys(name for tallies in per_rank for name in tallies):
        own = {rank: tallies[name] for rank, tallies in enumerate(per_rank) if name in tallies}
        whole = Tally(
            sum(t.seconds for t in own.values()), sum((t.bins for t in own.values()), Counter())
        )
        slowest = max(own, key=lambda rank: own[rank].mean)
        rows.append(
            {
                "name": name,
                "count": whole.bins.total(),
                "mean": whole.mean,
                "p95": whole.quantile(0.95),
                "slowest_rank": slowest,
                "slowest_mean": own[slowest].mean,
            }
        )
    return rows


def show(rows: list[dict[str, Any]]) -> str:
    cells = (
        [
            r["name"],
            r["count"],
            r["mean"] * 1e3,
            r["p95"] * 1e3,
            f"rank {r['slowest_rank']} ({r['slowest_mean'] * 1e3:.4g})",
        ]
        for r in rows
    )
    return table(["timing", "count", "mean ms", "p95 ms", "slowest (mean ms)"], cells)

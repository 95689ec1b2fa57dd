"""What a row of the table is: a measurement, the figures that it yields, and their targets."""

import math
from collections.abc import Callable, Mapping

from msgspec import Struct

from tests.lab.lab import Lab

_QUICK_SHARE = 0.4


class Trial(Struct, frozen=True):
    """One measurement of one peer, in a lab of its own."""

    lab: Lab
    peer: str
    quick: bool

    def seconds(self, full: float) -> float:
        return full * _QUICK_SHARE if self.quick else full


class Verdict(Struct, frozen=True):
    measured: str
    met: bool


class Target(Struct, frozen=True):
    """A bound on the figure of the peer `of`: by itself, as a multiple of the best of `times`,
    or as a difference from `over`. Meeting `otherwise` will do as well."""

    bound: str  # "at least" or "at most"
    limit: float
    times: tuple[str, ...] = ()
    over: str = ""
    of: str = "tunnel"
    otherwise: "Target | None" = None

    def __str__(self) -> str:
        text = f"{self.bound} {self.limit:g}"
        if self.times:
            best = "the best of " * (len(self.times) > 1)
            text += f"\N{MULTIPLICATION SIGN} {best}{', '.join(self.times)}"
        elif self.over:
            text += f" over {self.over}"
        return f"{text}, or {self.otherwise}" if self.otherwise else text

    def judge(self, figures: Mapping[str, float]) -> Verdict | None:
        """None if a peer that it needs has no figure."""
        if not {self.of, *self.times, self.over or self.of} <= figures.keys():
            return None
        higher_is_better = self.bound == "at least"
        value, limit = figures[self.of], self.limit
        measured = spell(value)
        if self.times:
            best = (max if higher_is_better else min)(figures[peer] for peer in self.times)
            limit *= best
            measured = f"{spell(value / best if best else math.inf)}\N{MULTIPLICATION SIGN}"
        elif self.over:
            limit += figures[self.over]
            measured = f"{value - figures[self.over]:+.3f}"
        met = value >= limit if higher_is_better else value <= limit
        if self.otherwise and (second := self.otherwise.judge(figures)):
            return Verdict(f"{measured}, {second.measured}", met or second.met)
        return Verdict(measured, met)


class Figure(Struct, frozen=True):
    label: str  # ends in its unit
    targets: tuple[Target, ...] = ()


class Row(Struct, frozen=True):
    name: str  # as typed on the command line
    table: str  # the marked table of the docs that shows it
    peers: tuple[str, ...]
    measure: Callable[[Trial], tuple[float, ...]]  # one value for each figure
    figures: tuple[Figure, ...]
    once: bool = False  # too slow to repeat, and steady enough not to need it


def spell(value: float) -> str:
    """Three significant digits, and never an exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    digits = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, digits):,.{min(max(digits, 0), 4)}f}"

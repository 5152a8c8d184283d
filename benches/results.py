"""How much a measurement runs, and the rows of the table that it gives."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from harness import EARLIER_TAILGATE, TAILGATE

T = TypeVar("T")

OURS = "tailgate"
EARLIER = "the earlier build"
# The binary of each build that is measured.
BUILDS = {OURS: TAILGATE} | ({EARLIER: EARLIER_TAILGATE} if EARLIER_TAILGATE else {})
BEST_PEER = "the best peer"
HEADER = "| work | tailgate | peers | ratio: median (range) | must reach | aim |\n|---|--:|---|---|---|---|"


@dataclass(frozen=True)
class Settings:
    rounds: int
    quick: bool
    with_aiperf: bool

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def alternate(self, names: Sequence[str], measure: Callable[[str], T]) -> dict[str, list[T]]:
        """Each round starts with another tool, so that none always has the same place in it."""
        results: dict[str, list[T]] = {name: [] for name in names}
        for turn in range(self.rounds):
            for place in range(len(names)):
                name = names[(turn + place) % len(names)]
                results[name].append(measure(name))
        return results


@dataclass(frozen=True)
class Goal:
    """At most `limit` times a peer's figure; without a peer, at most `limit` in the row's unit."""

    limit: float
    peer: str | None = None


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    # Each tool's figure in each round.
    figures: Mapping[str, Sequence[float]]
    must: Goal | None = None
    aim: Goal | None = None

    def __str__(self) -> str:
        peers = [name for name in self.figures if name != OURS]
        goals = [goal for goal in (self.must, self.aim) if goal]
        compared = dict.fromkeys([self.resolve(goal.peer) for goal in goals if goal.peer] or peers[:1])
        if EARLIER in peers:
            compared[EARLIER] = None
        return line(
            self.work,
            self.figure(OURS),
            "; ".join(f"{peer} {self.figure(peer)}" for peer in peers),
            "; ".join(self.spread(peer) for peer in compared),
            self.verdict(self.must),
            self.verdict(self.aim),
        )

    def median(self, name: str) -> float:
        return statistics.median(self.figures[name])

    def figure(self, name: str) -> str:
        return f"{number(self.median(name))} {self.unit}"

    def resolve(self, peer: str) -> str:
        return min((name for name in self.figures if name != OURS), key=self.median) if peer == BEST_PEER else peer

    def ratios(self, peer: str) -> list[float]:
        """Round by round. A peer that ran once stands against each of our rounds."""
        theirs = self.figures[peer]
        pairs = [(ours, theirs[turn % len(theirs)]) for turn, ours in enumerate(self.figures[OURS])]
        # Noise can make a difference of two latencies negative, and that must not pass for a win.
        return [ours / other if min(ours, other) > 0 else math.inf for ours, other in pairs]

    def spread(self, peer: str) -> str:
        ratios = self.ratios(peer)
        between = f" ({min(ratios):.2f}–{max(ratios):.2f})" if len(ratios) > 1 else ""
        return f"{statistics.median(ratios):.2f}× {peer}{between}"

    def verdict(self, goal: Goal | None) -> str:
        if goal is None:
            return ""
        if goal.peer:
            reached, wanted = statistics.median(self.ratios(self.resolve(goal.peer))), f"{goal.limit:g}× {goal.peer}"
        else:
            reached, wanted = self.median(OURS), f"under {goal.limit:g} {self.unit}"
        return f"{wanted}: {met(reached <= goal.limit)}"


def each(results: Mapping[str, Sequence[T]], figure: Callable[[T], float]) -> dict[str, list[float]]:
    return {name: [figure(result) for result in rounds] for name, rounds in results.items()}


def line(work: str, ours: str, peers: str = "", ratio: str = "", must: str = "", aim: str = "") -> str:
    return f"| {' | '.join([work, ours, peers, ratio, must, aim])} |"


def met(reached: bool) -> str:
    return "met" if reached else "**MISSED**"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"

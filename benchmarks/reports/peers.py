"""Ratios against peers."""

from collections.abc import Iterable, Mapping

from ..results import IN_A_GRAPH

OURS = ("tileformer", IN_A_GRAPH)  # in a race of whole models


def best(times: Mapping[str, float], peers: Iterable[str]) -> str | None:
    """The fastest of those that were raced."""
    return min((peer for peer in peers if peer in times), key=times.__getitem__, default=None)


def lead(
    times: Mapping[str, float], peers: Iterable[str], ours: str = "tileformer"
) -> float | None:
    """The best peer's time over ours, which is under 1 where that peer is faster."""
    peer = best(times, peers)
    return None if peer is None else times[peer] / times[ours]


def raced(races: Iterable[Iterable[str]], *but: str) -> list[str]:
    """Every other contender that any of the races has, so that none can be left uncounted."""
    return list(dict.fromkeys(name for names in races for name in names if name not in but))

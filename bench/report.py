#!/usr/bin/env python3
"""Prints the results that `compare.py --json` wrote, as a Markdown table or an SVG chart."""

import argparse
import json
import statistics
from pathlib import Path
from typing import TypedDict

HEADING = (
    "| Workload | attn, µs | Fastest peer, µs | Ratio | Other peers, µs |\n| --- | --: | --- | --: | --- |"
)
WIDTH, ROW, PARITY, PIXELS_PER_RATIO = 560, 18, 220, 1200


class Row(TypedDict):
    """The median burst of each side, in µs."""

    workload: str
    rounds: int
    us: float
    earlier_us: float | None
    peers: dict[str, float]


def row(workload: str, rounds: int, us: float, peers: dict[str, float]) -> Row:
    rounded = {peer: round(time, 2) for peer, time in peers.items()}
    return {"workload": workload, "rounds": rounds, "us": round(us, 2), "earlier_us": None, "peers": rounded}


def ratios(rows: list[Row]) -> dict[str, float]:
    """The fastest peer's time over ours, for each workload that has a peer."""
    return {row["workload"]: min(row["peers"].values()) / row["us"] for row in rows if row["peers"]}


def line(row: Row) -> str:
    ranking = sorted(row["peers"].items(), key=lambda peer: peer[1])
    fastest, *others = [f"{peer} {time:.1f}" for peer, time in ranking] or [""]
    ratio = "".join(f"{ratio:.2f}" for ratio in ratios([row]).values())
    return f"| {row['workload']} | {row['us']:.1f} | {fastest} | {ratio} | {', '.join(others)} |"


def summary(rows: list[Row]) -> str:
    gains = {row["workload"]: row["earlier_us"] / row["us"] for row in rows if row["earlier_us"]}
    return "".join(
        f"\n{side} time over ours: {statistics.geometric_mean(own.values()):.3f} as a geometric mean of "
        f"{len(own)}, and at least {min(own.values()):.3f}, on {min(own, key=own.__getitem__)}."
        for side, own in [("The fastest peer's", ratios(rows)), ("The earlier build's", gains)]
        if own
    )


def bar(index: int, name: str, ratio: float) -> str:
    top, length = ROW * (index + 2), min(max((ratio - 1) * PIXELS_PER_RATIO, -120), 290)
    colour, baseline = "#2a7f62" if ratio >= 1 else "#c2452d", top + 11
    return (
        f'<text x="10" y="{baseline}">{name}</text>'
        f'<rect x="{PARITY + min(length, 0):.0f}" y="{top}" width="{abs(length):.0f}" height="13" '
        f'fill="{colour}"/>'
        f'<text x="{PARITY + max(length, 0) + 6:.0f}" y="{baseline}">{ratio:.2f}</text>'
    )


def chart(ratios: dict[str, float]) -> str:
    height = ROW * (len(ratios) + 3)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"',
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Time of the fastest peer over ours; the line is 1.00</text>',
        *(bar(index, name, ratio) for index, (name, ratio) in enumerate(ratios.items())),
        f'<path d="M{PARITY} {2 * ROW - 4}V{height - ROW}" stroke="black"/></svg>',
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", action="store_true", help="print the chart")
    args = parser.parse_args()
    rows = json.loads(args.results.read_bytes())["rows"]
    print(chart(ratios(rows)) if args.chart else "\n".join([HEADING, *map(line, rows), summary(rows)]))


if __name__ == "__main__":
    main()

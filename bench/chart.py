#!/usr/bin/env python3
"""Draws the ratios of the first `compare.py` table on a Markdown page as an SVG bar chart."""

import argparse
import itertools
from pathlib import Path

WIDTH, ROW, PARITY, PIXELS_PER_RATIO = 560, 18, 220, 1200


def first_table(page: str) -> list[tuple[str, float]]:
    """Each workload and its ratio."""
    lines = itertools.dropwhile(lambda line: "| Fastest peer" not in line, page.splitlines())
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    _, _, *rows = ([cell.strip() for cell in line.split("|")[1:]] for line in table)
    return [(row[0], float(row[3])) for row in rows if row[3]]


def bar(index: int, name: str, ratio: float) -> str:
    top, length = ROW * (index + 2), min(max((ratio - 1) * PIXELS_PER_RATIO, -120), 290)
    colour, baseline = "#2a7f62" if ratio >= 1 else "#c2452d", top + 11
    return (
        f'<text x="10" y="{baseline}">{name}</text>'
        f'<rect x="{PARITY + min(length, 0):.0f}" y="{top}" width="{abs(length):.0f}" height="13" '
        f'fill="{colour}"/>'
        f'<text x="{PARITY + max(length, 0) + 6:.0f}" y="{baseline}">{ratio:.2f}</text>'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    ratios = first_table(parser.parse_args().page.read_text(encoding="utf-8"))
    height = ROW * (len(ratios) + 3)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"')
    print('font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>')
    print(
        '<text x="10" y="20" font-weight="bold">Time of the fastest peer over ours; the line is 1.00</text>'
    )
    print("\n".join(bar(index, name, ratio) for index, (name, ratio) in enumerate(ratios)))
    print(f'<path d="M{PARITY} {2 * ROW - 4}V{height - ROW}" stroke="black"/></svg>')


if __name__ == "__main__":
    main()

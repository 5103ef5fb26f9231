"""tickwise beside its peers and the hardware's floor, called from Python.

With no workloads named, it prints every table. docs/performance.md says what to install.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import chart
import heavy
import language_model
import small
import torch
from workloads import THIN


def bars_of(name: str, seconds: float, peers: dict[str, float]) -> chart.Bar:
    fastest = min(peers, key=peers.__getitem__)
    return chart.Bar(name, seconds, fastest, peers[fastest])


def language_bars(entrants: dict[str, language_model.Entrant]) -> Iterator[chart.Bar]:
    for weights, kind in language_model.PEERS.items():
        if kind in entrants:
            ours, theirs = (entrants[name].token_seconds for name in (weights, kind))
            yield chart.Bar(f"SmolLM2, {weights}", ours, f"llama.cpp {kind}", theirs)


def main() -> None:
    known = [*small.EVERYTHING, *heavy.EVERYTHING, "smollm2"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(known))
    parser.add_argument("--against", metavar="CHECKOUT", help="also race it on the thin models")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the README's chart")
    given = parser.parse_args()
    if unknown := set(given.names) - set(known):
        parser.error(f"no such workload: {', '.join(unknown)}; choose from {', '.join(known)}")
    names = given.names or known

    torch.set_num_threads(1)
    if results := [small.measure(name) for name in names if name in small.EVERYTHING]:
        print(small.report(results), end="\n\n", flush=True)
    if rows := [row for name in names if name in heavy.EVERYTHING for row in heavy.measure(name)]:
        print(heavy.report(rows), end="\n\n", flush=True)
    entrants = {}
    if "smollm2" in names:
        with tempfile.TemporaryDirectory() as folder:
            entrants = language_model.measure(folder)
        print(language_model.report(entrants), end="\n\n", flush=True)
    if given.chart:
        large = [bars_of(r.name, r.seconds, r.peers) for r in rows if r.name in heavy.CHARTED]
        panels = {
            "Small models": [bars_of(r.name, r.seconds, r.peers) for r in results],
            "Large models": [*large, *language_bars(entrants)],
        }
        chart.draw({title: bars for title, bars in panels.items() if bars}, given.chart)
    if given.against:
        script = Path(__file__).with_name("against.py")  # which must not have imported tickwise
        subprocess.run([sys.executable, script, given.against, *THIN], check=True)


if __name__ == "__main__":
    main()

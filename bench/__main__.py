"""Measures the agent in the sandbox, prints a table for each work, and writes JSON. Needs root."""

from __future__ import annotations

import argparse
import json
import os
import platform
import statistics
import sys
from pathlib import Path

from bench.meters import Figures
from bench.stages import STAGES, Subject
from bench.works import WORKS, Work
from ovn_metadata.cmd import output
from ovn_metadata.errors import Error
from ovn_metadata.sandbox import seal
from ovn_metadata.system import confinement
from tests.sandbox.scope import scope


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="\n".join(f"{name:15}{work.measure.__doc__}" for name, work in WORKS.items()),
    )
    parser.add_argument("works", nargs="*", metavar="WORK", help="default: all")
    parser.add_argument("--peer", type=Path, help="the path of neutron-ovn-metadata-agent")
    parser.add_argument("--base", type=Path, help="the path of another release's agent")
    parser.add_argument("--only", help="subjects, such as flow/nova,base:flow/nova,neutron")
    parser.add_argument("--runs", type=int, default=3, help="of each measurement (default: 3)")
    parser.add_argument("--networks", type=int, default=100, help="in `dense` (default: 100)")
    parser.add_argument("--ports", type=int, default=20000, help="in `large` (default: 20000)")
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("build/bench.json"),
        help="the file to write; it keeps the figures that are not measured again",
    )
    args = parser.parse_args()
    if unknown := set(args.works) - WORKS.keys():
        parser.error(f"no such work: {', '.join(sorted(unknown))}")
    return args


def _summary(runs: list[Figures]) -> tuple[Figures, Figures]:
    """Return each figure's median, and its spread: the highest less the lowest."""
    values = {name: [run[name] for run in runs] for name in runs[0]}
    return (
        {name: round(statistics.median(each), 3) for name, each in values.items()},
        {name: round(max(each) - min(each), 3) for name, each in values.items()},
    )


def _table(medians: dict[str, Figures], spreads: dict[str, Figures]) -> str:
    def cell(subject: str, name: str) -> str:
        if (median := medians[subject].get(name)) is None:
            return "-"
        digits, spread = 2 if median < 100 else 0, spreads.get(subject, {}).get(name)
        return f"{median:,.{digits}f}" + (f" ({spread:,.{digits}f})" if spread else "")

    names = dict.fromkeys(name for figures in medians.values() for name in figures)
    return output.table(
        ["median (spread)", *medians],
        ([name, *(cell(subject, name) for subject in medians)] for name in names),
    )


def _measure(work: Work, subject: Subject, args: argparse.Namespace) -> Figures:
    with scope():
        return work.measure(STAGES[subject.datapath](subject), args)


def main() -> None:
    args = _parse()
    seal.enter()
    confinement.raise_descriptor_limit()
    earlier = json.loads(args.json.read_text()) if args.json.exists() else {}
    works, spreads = earlier.get("works", {}), earlier.get("spreads", {})
    machine = {
        "cores": os.cpu_count(),
        "architecture": platform.machine(),
        "python": platform.python_version(),
    }
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in args.works or WORKS:
        work, medians, spread = (
            WORKS[name],
            works.setdefault(name, {}),
            spreads.setdefault(name, {}),
        )
        peers = (
            [Subject("namespace", peer=args.peer.absolute())]
            if args.peer and work.with_peer
            else []
        )
        bases = [each._replace(base=args.base.absolute()) for each in work.subjects if args.base]
        for subject in [*work.subjects, *bases, *peers]:
            if not args.only or str(subject) in args.only.split(","):
                runs = [_measure(work, subject, args) for _ in range(args.runs)]
                medians[str(subject)], spread[str(subject)] = _summary(runs)
                document = {"format": 1, "machine": machine, "works": works, "spreads": spreads}
                args.json.write_text(json.dumps(document, indent=1) + "\n")
        print(f"{name}: {work.measure.__doc__}\n{_table(medians, spread)}\n", flush=True)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"bench: {error}")

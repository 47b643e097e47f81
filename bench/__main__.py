"""Measures the agent in the sandbox, prints a table for each work, and writes JSON. Needs root."""

from __future__ import annotations

import argparse
import json
import os
import platform
import sys
from pathlib import Path

from bench.meters import Figures
from bench.stages import STAGES, Subject
from bench.works import WORKS
from ovn_metadata.cmd import output
from ovn_metadata.errors import Error
from ovn_metadata.sandbox import seal
from ovn_metadata.system import descriptors


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="\n".join(f"{name:15}{work.measure.__doc__}" for name, work in WORKS.items()),
    )
    parser.add_argument("works", nargs="*", metavar="WORK", help="default: all")
    parser.add_argument("--peer", type=Path, help="the path of neutron-ovn-metadata-agent")
    parser.add_argument("--only", help="one subject, such as flow/nova or neutron")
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


def _table(by_subject: dict[str, Figures]) -> str:
    names = dict.fromkeys(name for figures in by_subject.values() for name in figures)
    return output.table(
        ["figure", *by_subject],
        (
            [
                name,
                *(
                    f"{each[name]:,.{2 if each[name] < 100 else 0}f}" if name in each else "-"
                    for each in by_subject.values()
                ),
            ]
            for name in names
        ),
    )


def main() -> None:
    args = _parse()
    seal.enter()
    descriptors.raise_limit()
    works = json.loads(args.json.read_text())["works"] if args.json.exists() else {}
    machine = {
        "cores": os.cpu_count(),
        "architecture": platform.machine(),
        "python": platform.python_version(),
    }
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in args.works or WORKS:
        work, by_subject = WORKS[name], works.setdefault(name, {})
        peers = (
            [Subject("namespace", peer=args.peer.absolute())]
            if args.peer and work.with_peer
            else []
        )
        for subject in [*work.subjects, *peers]:
            if args.only in (None, str(subject)):
                with seal.scope():
                    figures = work.measure(STAGES[subject.datapath](subject), args)
                by_subject[str(subject)] = {key: round(value, 3) for key, value in figures.items()}
                document = {"format": 1, "machine": machine, "works": works}
                args.json.write_text(json.dumps(document, indent=1) + "\n")
        print(f"{name}: {work.measure.__doc__}\n{_table(by_subject)}\n", flush=True)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"bench: {error}")

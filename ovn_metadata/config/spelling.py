"""Finds options that were meant for us, and are not read as they were meant.

Neutron's files hold hundreds of options that are none of our business, so an unknown name alone
is no mistake, except in a section that is ours alone.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ovn_metadata.config import options
from ovn_metadata.config.ini import Assignment
from ovn_metadata.errors import InputError
from ovn_metadata.system import compat

LIKENESS = 0.85  # one slip in a name of seven letters

_OURS_ALONE = ("metadata", "northbound", "flow", "metadata_rate_limiting", "metadata_haproxy")
_EXTENSIONS = ("agent", "extensions")  # neutron-ovn-agent's
_RUN_BESIDE = (
    "keep Neutron's own neutron-ovn-agent for those, take 'metadata' out of its list, and run this "
    "agent beside it as neutron-ovn-metadata-agent, with no [metadata] register_as"
)
_RENAMED = {"nova_metadata_ip": "nova_metadata_host"}


class Mistake(NamedTuple):
    detail: str
    advice: str
    is_harmless: bool = False


def _known() -> dict[str, set[str]]:
    known = {
        name: {option.dest for option in members} for name, members in options.SECTIONS.items()
    }
    known["DEFAULT"].update(option.dest for option in compat.log_options())
    return known


def _nearest(word: str, candidates: Iterable[str], likeness: float = LIKENESS) -> str:
    by_lower = {each.lower(): each for each in sorted(candidates)}
    found = difflib.get_close_matches(word.lower().replace("-", "_"), by_lower, 1, likeness)
    return by_lower[found[0]] if found else ""


def review(assignments: list[Assignment]) -> Iterator[Mistake]:
    known = _known()
    present = {(each.section, each.name) for each in assignments}
    for each in assignments:
        if each.name in known.get(each.section, ()):
            yield from _review_value(each)
        elif meant := _meant(each, known):
            # Where the right one is set as well, the other is a leftover, or another program's.
            advice = "write it as [{}] {}".format(*meant)
            yield Mistake(f"{each} is ignored", advice, is_harmless=meant in present)
        elif each.section in _OURS_ALONE:
            yield Mistake(f"{each} is no option", "see ovn-metadata-agent.conf.sample")


def refuse_other_extensions(assignments: list[Assignment]) -> None:
    """Raise InputError if replacing a neutron-ovn-agent with these options would lose a job."""
    for each in [each for each in assignments if (each.section, each.name) == _EXTENSIONS][-1:]:
        if others := ", ".join(sorted(set(re.findall(r"[\w-]+", each.text)) - {"metadata"})):
            raise InputError(f"{each} names {others}, but we serve metadata alone; {_RUN_BESIDE}")


def _meant(assignment: Assignment, known: dict[str, set[str]]) -> tuple[str, str] | None:
    name = _RENAMED.get(assignment.name, assignment.name)
    section = _nearest(assignment.section.strip(), known, 0.8)
    if nearest := _nearest(name, known.get(section, ())):
        return section, nearest
    # A short name, such as `backend` or `debug`, may well be another section's own.
    if section or name.count("_") > 1 or name == "datapaths":
        return next(((other, name) for other, names in known.items() if name in names), None)
    return None


def _review_value(assignment: Assignment) -> Iterator[Mistake]:
    text = assignment.text
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    if not is_quoted and re.search(r"(^|\s)[#;]\s|\s#", text):
        detail = f"{assignment}: what looks like a comment is part of the value"
        yield Mistake(detail, "give the comment a line of its own, or quote the value")
    elif re.fullmatch("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]", text):
        detail = f"{assignment}: its typographic quotes are part of the value"
        yield Mistake(detail, "use plain quotes, or none")

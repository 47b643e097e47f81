"""The README and the pages under docs/, taken apart."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", *DOCS]

_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_QUOTED = re.compile(r"`([^`]+)`")


def blocks(page, language):
    found = _FENCED.findall(page.read_text())
    return [textwrap.dedent(text) for kind, text in found if kind == language]


def prose(page):
    return _FENCED.sub("", page.read_text())


def quoted(page):
    """Return what the prose and the tables set in backquotes."""
    return [" ".join(text.split()) for text in _QUOTED.findall(prose(page))]


def commands(page):
    """Return each line of a script, and each that follows a prompt, without its sudo."""

    def lines(language):
        return "".join(blocks(page, language)).replace("\\\n", "").splitlines()

    prompted = [found[1] for line in lines("console") if (found := re.match(r"\w*[#$] (.*)", line))]
    return [line.strip().removeprefix("sudo ") for line in [*lines("sh"), *prompted]]


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)", _QUOTED.sub("", prose(page)))
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

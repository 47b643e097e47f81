import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.errors import InputError
from ovn_metadata.store.editing.draft import Draft

NEW = {"s": "b"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("id: a", "id: a\nd:\n  - s: b\n"),
        ("id: a # one\n\n# end\n", "id: a # one\nd:\n  - s: b\n\n# end\n"),
        ("d:   # none\nid: a\n", "d:   # none\n  - s: b\nid: a\n"),
        ("d: []  # none\n", "d:  # none\n  - s: b\n"),
        ("d: ~", "d:\n  - s: b\n"),
        ("d:\n- s: a # one\n# next\nid: a\n", "d:\n- s: a # one\n- s: b\n# next\nid: a\n"),
        ("d:\n    -   {s: a}\n", "d:\n    -   {s: a}\n    - {s: b}\n"),
        ("d:\n  -\n    s: a\n", "d:\n  -\n    s: a\n  - s: b\n"),
        ("d: [{s: a}] # one\n", "d: [{s: a}, {s: b}] # one\n"),
        ("d: [\n  {s: a}  # one\n]\n", "d: [\n  {s: a},  # one\n  {s: b}\n]\n"),
        ("d: [\n  {s: a},\n]\n", "d: [\n  {s: a},\n  {s: b},\n]\n"),
        ("d: {s: a}\n", "d: [{s: a}, {s: b}]\n"),
        ("d:\n  s: a # one\n  t: c\n", "d:\n  - s: a # one\n    t: c\n  - s: b\n"),
        ("u: |\n  😀\n\n# end\n", "u: |\n  😀\n\nd:\n  - s: b\n# end\n"),
        ("id: a\nu: |\n  no newline", "id: a\nd:\n  - s: b\nu: |\n  no newline"),
        ("---\n  id: a\n...\n", "---\n  id: a\n  d:\n    - s: b\n...\n"),
        ("e: &e [{s: a}]\nd: *e\n", "e: &e [{s: a}]\nd:\n  - s: a\n  - s: b\n"),
        ('{"id": "a"}', '{"id": "a", "d": [{"s": "b"}]}'),
        (
            '{\n\t"id": "a" // one\n}\n',
            '{\n\t"id": "a", // one\n\t"d": [\n\t\t{"s": "b"}\n\t]\n}\n',
        ),
    ],
)
def test_an_item_is_added_in_the_style_of_its_surroundings(before, after):
    draft = Draft(before, "a.json" if before.startswith("{") else "a.yaml")
    draft.append((), "d", NEW)
    assert draft.text == after


@pytest.mark.parametrize(
    ("before", "path", "after"),
    [
        ("d:\n# A\n- s: a # one\n  t: c\n# B\n- s: b\n", ("d", 0), "d:\n# A\n# B\n- s: b\n"),
        ("d: # all\n  - s: a\nid: a", ("d", 0), "d: [] # all\nid: a"),
        ("d: [a, b, c]", ("d", 1), "d: [a, c]"),
        ("d: [a, b]", ("d", 1), "d: [a]"),
        ("d: [\n  a, # one\n  b # two\n]", ("d", 1), "d: [\n  a # one\n]"),
        ("d:\n- s: a\n  t: c\n", ("d", 0, "s"), "d:\n- t: c\n"),
        ("d:\n- s: a\n  t:\n  - c\n", ("d", 0, "t"), "d:\n- s: a\n"),
        ("d:\n- s: a\n", ("d", 0, "s"), "d:\n- {}\n"),
        ("e: &e {s: a}\nd: {<<: *e}", ("d", "s"), "e: &e {s: a}\nd: {<<: *e, s: null}"),
    ],
)
def test_removal_takes_nothing_else(before, path, after):
    draft = Draft(before, "a.yaml")
    draft.remove(path)
    assert draft.text == after


def test_a_change_that_an_alias_would_spread_is_refused():
    with pytest.raises(InputError, match=r"a\.yaml:1: .* in an editor"):
        Draft("d: &d [a]\ne: *d\n", "a.yaml").append((), "d", "b")


TEXT = st.text(max_size=6) | st.sampled_from(["no", "1:0", "null", "a: b", "#", "0123", "- x"])
DEVICE = st.dictionaries(st.sampled_from("abc"), TEXT | st.lists(TEXT, max_size=2), min_size=1)
LAYOUTS = {
    "block": yaml.safe_dump,
    "flow": lambda data: yaml.safe_dump(data, default_flow_style=True),
    "mixed": lambda data: yaml.safe_dump(data, default_flow_style=None, indent=4, width=20),
    "json": json.dumps,
    "tall json": lambda data: json.dumps(data, indent=2),
}


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(
    st.sampled_from(list(LAYOUTS)), st.lists(DEVICE, max_size=3), DEVICE, TEXT, st.integers(0, 9)
)
def test_another_reader_finds_what_was_meant(layout, devices, device, text, pick):
    draft = Draft(LAYOUTS[layout]({"d": devices, "z": "end"}), f"a.{layout.split()[-1]}")
    devices = [*map(dict, devices), dict(device)]
    draft.append((), "d", device)
    index = pick % len(devices)
    draft.set(("d", index), "b", text)
    devices[index]["b"] = text
    key = sorted(devices[index])[pick % len(devices[index])]
    draft.remove(("d", index, key))
    del devices[index][key]
    draft.remove(("d", pick // 2 % len(devices)))
    del devices[pick // 2 % len(devices)]
    load = json.loads if "json" in layout else yaml.safe_load
    assert load(draft.text) == {"d": devices, "z": "end"}

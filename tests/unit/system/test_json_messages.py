import json

from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.system.compat import Parser

TEXT = st.text('{}"\\[]: aé\n', max_size=6)
VALUES = st.recursive(
    TEXT | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3), max_size=3), st.integers(1, 20))
def test_messages_come_out_whole_wherever_the_stream_is_cut(messages, size):
    stream, parser, read = "\n".join(map(json.dumps, messages)), Parser(), []
    for start in range(0, len(stream), size):
        part = stream[start : start + size]
        while part:
            part = part[parser.feed(part) :]
            if parser.is_done():
                read.append(parser.finish())
                parser = Parser()
    assert read == messages


def test_what_is_not_json_gives_a_complaint():
    parser = Parser()
    assert parser.feed("{nonsense}{") == 10
    assert parser.is_done() and isinstance(parser.finish(), str)

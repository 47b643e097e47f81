"""Whatever the order of edits and of libvirt's events, the outcome is that of a fresh start."""

import dataclasses
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.store.directory import reading, tracker
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Domain, Nic
from ovn_metadata.system import files
from tests.unit.store.conftest import stop
from tests.unit.store.samples import ID

MAC, OTHER_ID = "52:54:00:00:00:01", ID.replace("beef", "cafe")
HEADS = ["id: a", "id: b", f"id: {ID}", f"domain_uuid: {OTHER_ID}", "domain: web1"]
BODIES = ["", "profiles: db", "user_data_file: data", f"nics: {{mac: {MAC}}}", "nmae: x"]
PROFILES = ["project: p", "default_profile: false", "user_data_file: ../data", "["]
DOMAINS = [
    Domain("", "web1", nics=(Nic(MAC),)),
    Domain("", "web1", is_running=False),
    Domain("", "web2", keys="profiles: db"),
]


def edits(names, texts):
    return st.tuples(st.sampled_from(names), st.sampled_from([None, *texts]))


STEPS = st.lists(
    st.one_of(
        edits(["1.yaml", "2.yaml"], [f"{head}\n{body}" for head in HEADS for body in BODIES]),
        edits(["profiles/default.yaml", "profiles/db.yaml"], PROFILES),
        edits(["data"], ["#!/bin/a", "#!/bin/b"]),
        edits([ID, OTHER_ID], DOMAINS),
        st.just(("rest", None)),
    ),
    min_size=8,
    max_size=24,
)


def outcome(directory):
    found = directory.instances(even_refused=True)
    return sorted(found, key=lambda each: (each.file, each.id)), directory.problems()


def come_to_rest(directory):
    directory.catch_up()
    wait(lambda: not directory._backlog, "an empty backlog")


@given(STEPS)
@settings(max_examples=60, deadline=None, derandomize=True)
def test_following_ends_where_a_fresh_start_does(steps):
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(tracker, "CATCH_UP_S", 60),
        mock.patch.object(tracker, "SAVE_GRACE_S", 0.001),
        mock.patch.object(reading, "_words_of", lambda _: []),  # a fresh start cannot know those
    ):
        (Path(name) / "profiles").mkdir()
        followed, domains = InstanceDirectory(name).watch(), {}
        followed.set_domains({})
        for key, value in steps:
            if key == "rest":
                come_to_rest(followed)
            elif key in (ID, OTHER_ID):
                domains[key] = value and dataclasses.replace(value, id=key)
                followed.set_domains({key: domains[key]})
            elif value:
                files.replace(Path(name, key), value.encode())
            else:
                Path(name, key).unlink(missing_ok=True)
        come_to_rest(followed)
        stop(followed)
        fresh = InstanceDirectory(name)
        fresh.set_domains(domains)
        assert outcome(followed) == outcome(fresh.load())

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ovn_metadata.config import Remote
from ovn_metadata.ovn.northbound.apply import SCHEMA
from ovn_metadata.ovn.northbound.watch import Watcher
from ovn_metadata.sandbox.database import Database
from ovn_metadata.sandbox.machine import wait
from tests.functional.northbound.operator import MD, Operator


def populate(nb):
    for number, name in enumerate("ab"):
        nb.switch(name, f"10.{number}.0.0/24", f"10.{number}.0.2")
        nb.attach(name, f"10.{number}.0.1/24")
        nb.dhcp(
            f"10.{number}.0.0/24",
            f"{name}-vm",
            router=f"10.{number}.0.1",
            classless_static_route=f"{{192.168.0.0/16,  10.{number}.0.5}}",
        )
    nb.ctl("""lr-route-add r 0.0.0.0/0 10.0.0.9
              lr-policy-add r 100 'ip4.src == 10.1.0.7' drop
              lsp-set-addresses b-vm dynamic
              set Logical_Switch_Port b-vm 'dynamic_addresses="02:00:00:00:00:09 10.1.0.2"'""")


def before_first_plan(copy, happen):
    """Have something happen once the copy's rows are held still for its next transaction."""

    def plan():
        del copy.replica.plan
        happen()
        return copy.replica.plan()

    copy.replica.plan = plan


def test_sync_then_remove_leaves_the_dump_as_it_was_and_dry_runs_change_nothing(nb, tool):
    def changes(*arguments):
        done = tool.tool("northbound", *arguments, "--format", "json")
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)["changes"]

    populate(nb)
    before = nb.dump()
    foretold = changes("sync", "--dry-run")
    assert nb.dump() == before
    assert changes("sync") == foretold
    assert {change["item"] for change in foretold} == {"localport", "addresses", "route", "policy"}
    synced = nb.dump()
    assert tool.tool("northbound", "sync").stdout == "nothing to change\n"
    assert tool.tool("northbound", "remove", "--dry-run").stdout.endswith(
        f"dry run: {len(foretold)} changes not made\n"
    )
    assert nb.dump() == synced != before
    assert {change["action"] for change in changes("remove")} == {"remove"}
    assert nb.dump() == before


def test_an_error_gives_status_1_and_the_rest_is_done(nb, tool):
    nb.switch("full", "10.0.0.0/24")
    nb.ctl("set Logical_Switch full other_config:exclude_ips=10.0.0.1..10.0.0.254")
    nb.switch("roomy", "10.0.0.0/24")
    done = tool.tool("northbound", "sync")
    assert done.returncode == 1
    assert "error: switch full: subnet 10.0.0.0/24 is full" in done.stdout
    assert nb.ips("roomy") == ["10.0.0.254"]


def test_a_database_that_is_away_is_one_line(nb, tool):
    nb.database.stop()
    done = tool.tool("northbound", "sync")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"ovn-metadata: cannot reach OVN_Northbound at {nb.database.address}")


@pytest.mark.parametrize("router_only", [False, True])
def test_copies_that_plan_from_the_same_rows_make_each_thing_once(nb, router_only):
    populate(nb)
    if router_only:  # so that the index on port names cannot be what stops the losers
        nb.sync()
        nb.ctl(f"lr-route-del r {MD}\nlr-policy-del r")
    copies = [nb.connect() for _ in range(4)]
    all_planned = threading.Barrier(len(copies), timeout=20)

    def race(copy):
        before_first_plan(copy, all_planned.wait)
        return bool(copy.commit().changes)

    with ThreadPoolExecutor(len(copies)) as pool:
        assert sorted(pool.map(race, copies)) == [False, False, False, True]
    assert (len(nb.localports()), len(nb.routes())) == (2, 2)
    assert len(nb.database.rows("Logical_Router_Policy", priority=32767)) == 2


def test_an_edit_between_plan_and_commit_is_not_lost(nb):
    nb.switch("sw")
    dhcp = nb.dhcp("10.0.0.0/24", "sw-vm")
    copy, theirs = nb.connect(), "{10.5.0.0/16,10.0.0.5}"
    before_first_plan(copy, lambda: nb.set_options(dhcp, classless_static_route=theirs))
    copy.commit()
    assert copy.preview().changes == []
    assert nb.option(dhcp) == f"{{{MD}/32,10.0.0.254, 10.5.0.0/16,10.0.0.5}}"


def test_a_watcher_follows_changes_and_a_database_that_was_replaced(nb):
    nb.database.stop()
    watcher = Watcher(nb.remote)
    watcher.start()
    try:
        assert not watcher.status()["connected"] and watcher.status()["problems"]
        nb.database.start()
        nb.switch("sw", "10.0.0.0/24")
        wait(nb.localports, "a localport")
        backup = nb.database.file.read_bytes()
        nb.port("sw", "sw-vm", "10.0.0.254")
        wait(lambda: nb.ips("sw") == ["10.0.0.253"], "it to move")
        nb.ctl("set Logical_Switch sw other_config:exclude_ips=10.0.0.0..10.0.0.255")
        wait(lambda: "is full" in str(watcher.status()["problems"]), "the problem")

        nb.database.stop()
        wait(lambda: not watcher.status()["connected"], "the loss to show")
        nb.database.file.write_bytes(backup)
        nb.host.run(
            [
                "ovsdb-tool",
                "transact",
                nb.database.file,
                json.dumps(
                    [
                        "OVN_Northbound",
                        {
                            "op": "update",
                            "table": "Logical_Switch",
                            "where": [],
                            "row": {"other_config": ["map", [["subnet", "10.7.0.0/24"]]]},
                        },
                    ]
                ),
            ]
        )
        nb.database.start()
        wait(lambda: nb.ips("sw") == ["10.7.0.254"], "a full sync")
        wait(
            lambda: watcher.status() == {"connected": True, "problems": [], "warnings": []},
            "a clean status",
        )
    finally:
        watcher.stop()


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_watch_prints_each_change_once_and_ends_cleanly(nb, tool, flags):
    def reported():
        lines = (nb.host.directory / "watch.log").read_text().splitlines()
        return [
            change["subject"]["name"]
            for line in lines
            if line.startswith("{")
            for change in json.loads(line)["changes"]
        ]

    nb.switch("one")
    watch = nb.host.spawn(
        "watch", tool.tool_argv("northbound", "sync", "--watch", "--format=json", *flags)
    )
    wait(reported, "the first report")
    nb.switch("two")
    wait(lambda: reported() == ["one", "two"], "the second report")
    assert len(nb.localports()) == (0 if flags else 2)
    assert watch.stop() == 0


def test_a_schema_without_route_tables_nexthops_and_balancer_groups_will_do(host, tool):
    schema = json.loads(Path("/usr/share/ovn/ovn-nb.ovsschema").read_text())
    tables = schema["tables"]
    del schema["cksum"], tables["Load_Balancer_Group"]
    for table, column in [
        ("Logical_Router_Static_Route", "route_table"),
        ("Logical_Router_Policy", "nexthops"),
        ("Logical_Switch", "load_balancer_group"),
        ("Logical_Router", "load_balancer_group"),
    ]:
        del tables[table]["columns"][column]
    path = host.directory / "old.ovsschema"
    path.write_text(json.dumps(schema))
    nb = Operator.with_empty_database(host, path)
    nb.switch("sw")
    nb.attach("sw", "10.0.0.1/24")
    nb.ctl("lrp-set-options r-sw route_table=blue")
    assert nb.sync() == []
    assert nb.routes() == [(f"{MD}/32", "10.0.0.254", "")]
    assert sorted(nb.policies().values()) == ["10.0.0.254", "drop"]


def test_watchers_on_each_member_of_a_cluster_make_each_thing_once(host, caplog):
    members = [Database(host, f"nb{n}", SCHEMA, Path(f"/run/ovn/nb{n}.sock")) for n in range(3)]
    raft = [f"unix:/run/ovn/raft{n}" for n in range(3)]
    host.run(["ovsdb-tool", "create-cluster", members[0].file, members[0].schema, raft[0]])
    for member, address in zip(members[1:], raft[1:], strict=True):
        host.run(["ovsdb-tool", "join-cluster", member.file, SCHEMA, address, raft[0]])
    for member in members:
        member.start()
        host.run(["ovsdb-client", "wait", member.address, SCHEMA, "connected"])
    nb = Operator(host, members[0])
    watchers = [Watcher(Remote((member.address,))) for member in members]
    with contextlib.ExitStack() as stack:
        for watcher in watchers:
            watcher.start()
            stack.callback(watcher.stop)
        wait(lambda: all(watcher.status()["connected"] for watcher in watchers), "connections")
        for number in range(8):
            nb.switch(f"sw{number}")
            nb.attach(f"sw{number}", f"10.{number}.0.1/24")
        wait(lambda: len(nb.policies()) == 9, "the policies")
        members[0].appctl("cluster/failure-test", "transfer-leadership")  # as before a snapshot
        wait(lambda: "follower" in members[0].appctl("cluster/status", SCHEMA), "another leader")
        nb.switch("late")
        nb.attach("late", "10.8.0.1/24")
        wait(lambda: len(nb.policies()) == 10, "one more policy")
        wait(lambda: not any(watcher.status()["problems"] for watcher in watchers), "calm")
    assert (len(nb.localports()), len(nb.routes())) == (9, 1)
    assert len(nb.database.rows("Logical_Router_Policy")) == 10
    assert "sync failed" not in caplog.text

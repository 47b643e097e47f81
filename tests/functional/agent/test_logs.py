import json
import re
from pathlib import Path

import pytest

from ovn_metadata.sandbox.machine import wait
from tests.sandbox.nova import SECRET


def access_line(guest, network):
    return re.compile(
        rf"instance={guest.instance} network={network.id} source={guest.ip} method=GET "
        r"path='/once' status=200 time=[\d.]+ms"
    )


def test_a_json_log_has_one_access_line_for_a_request(cloud, agent):
    log = agent.host.directory / "agent.json"
    agent.start({"use_json": True, "log_file": log, "debug": True, "max_logfile_count": ""})
    guest = cloud.add_guest(network := cloud.add_network())
    guest.wait_served()
    guest.get("/once?token=private")
    wait(lambda: "/once" in log.read_text(), "the access line")
    agent.stop()

    records = [json.loads(line) for line in log.read_text().splitlines()]
    (record,) = [each for each in records if "/once" in each["message"]]
    assert access_line(guest, network).fullmatch(record["message"])
    assert (record["name"], record["levelname"]) == ("ovn_metadata.access", "INFO")
    assert SECRET not in log.read_text()


def test_access_lines_can_be_turned_off_and_a_misspelt_option_is_logged(cloud, agent):
    agent.start({"default_log_levels": "ovn_metadata.access=WARN", "metadata.bakend": "local"})
    guest = cloud.add_guest(cloud.add_network())
    guest.wait_served()
    guest.get("/once")
    agent.stop()
    (warning,) = [line for line in agent.log().splitlines() if " INFO " not in line]
    assert warning.endswith("[metadata] bakend is ignored; write it as [metadata] backend")
    assert "/once" not in agent.log()


def test_the_journal_gets_structured_entries(cloud, agent, need):
    journald = "/lib/systemd/systemd-journald"
    need(journald, "journalctl")
    # It would also write below /var/log, and read the machine's config.
    agent.host.run("""mount -t tmpfs tmpfs /var/log; mount -t tmpfs tmpfs /etc/systemd
                      mkdir -p /run/systemd/journal; systemd-id128 new > /run/machine-id
                      printf '[Journal]\\nReadKMsg=no\\nAudit=\\n' > /etc/systemd/journald.conf
                      mount --bind /run/machine-id /etc/machine-id""")
    script = f"mount -t cgroup2 -o ro none /sys/fs/cgroup; exec {journald}"  # it only reads there
    command = ["unshare", "--cgroup", "--mount", "sh", "-ec", script]
    agent.host.spawn("journald", command, Path("/run/systemd/journal/socket").exists)
    agent.start({"use_journal": True})
    guest = cloud.add_guest(network := cloud.add_network())
    guest.wait_served()
    guest.get("/once")

    def entries():
        found = agent.host.attempt(["journalctl", "-qojson", "LOGGER_NAME=ovn_metadata.access"])
        return [json.loads(line) for line in found.stdout.splitlines() if "/once" in line]

    (entry,) = wait(entries, "the access line in the journal")
    assert access_line(guest, network).search(entry["MESSAGE"])
    assert (entry["PRIORITY"], entry["SYSLOG_IDENTIFIER"]) == ("6", "ovn-metadata-agent")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"metadata.metrics_listen": "127.0.0.1:port"}, "metrics_listen"),
        ({"use_syslog": True, "syslog_log_facility": "nonesuch"}, "cannot set up logging"),
        ({"max_logfile_count": "many"}, "[DEFAULT] max_logfile_count"),
    ],
)
def test_a_bad_option_for_watching_is_one_line(agent, settings, cause):
    agent.configure(settings)
    done = agent.host.attempt(agent.command)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert (done.returncode, cause in line) == (2, True)

"""tools/install-packages, on a copy-on-write /etc and /usr/sbin with a scripted package manager."""

import os
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"
POLICY = Path("/usr/sbin/policy-rc.d")
WANTS = Path("/etc/systemd/system/multi-user.target.wants")

# As Debian's packages do, an installation enables a service, and starts it if the policy allows.
APT_GET = f"""#!/bin/sh
echo "$*" >>/run/apt-calls
case $1 in
--simulate) cat /run/plan;;
install)
    ln -s /lib/systemd/system/new.service {WANTS}/
    ln -s ../init.d/new /etc/rc2.d/S01new
    {POLICY} new start || [ $? = 101 ] && [ ! -e /run/fail ];;
esac
"""
DPKG_QUERY = """#!/bin/sh
grep -qx "$3" /run/missing && echo not-installed || echo installed
"""


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def install(host, monkeypatch):
    for number, directory in enumerate(["/etc", os.path.realpath("/usr/sbin")]):
        host.run(f"""mkdir /run/upper{number} /run/work{number}
            mount -t overlay overlay {directory} \
                -o lowerdir={directory},upperdir=/run/upper{number},workdir=/run/work{number}""")
    host.run(f"mkdir -p {WANTS} /etc/rc2.d /run/bin; ln -s /old.service {WANTS}/; rm -f {POLICY}")
    write_script(Path("/run/bin/apt-get"), APT_GET)
    write_script(Path("/run/bin/dpkg-query"), DPKG_QUERY)
    monkeypatch.setenv("PATH", "/run/bin", prepend=":")

    def run(use, missing, plan=""):
        Path("/run/missing").write_text("\n".join(missing))
        Path("/run/plan").write_text(plan)
        Path("/run/apt-calls").write_text("")
        done = host.attempt([TOOLS / "install-packages", use])
        return done, Path("/run/apt-calls").read_text().splitlines()

    return run


def test_only_missing_packages_are_installed_and_the_demo_takes_fewer(install):
    done, calls = install("demo", ["tcpdump"])
    assert (done.returncode, calls) == (0, [])
    done, calls = install("test", ["ovn-host", "tcpdump"])
    assert done.returncode == 0, done.stderr
    assert calls[-1].startswith("install")
    assert sorted(calls[-1].rpartition("=0 ")[2].split()) == ["ovn-host", "tcpdump"]
    assert not POLICY.exists()


@pytest.mark.parametrize("fails", [False, True])
def test_no_service_is_started_or_left_enabled(install, fails):
    theirs = "#!/bin/sh\ntouch /run/started\n"
    write_script(POLICY, theirs)
    if fails:
        Path("/run/fail").touch()
    done, _ = install("demo", ["haproxy"])
    assert bool(done.returncode) == fails
    assert not Path("/run/started").exists()
    assert POLICY.read_text() == theirs
    assert (WANTS / "old.service").is_symlink() and not (WANTS / "new.service").is_symlink()
    assert [path.name for path in Path("/etc/rc2.d").glob("*01new")] == ["K01new"]


def test_it_refuses_to_upgrade_an_open_vswitch_that_is_there(install):
    done, calls = install(
        "demo",
        ["ovn-host"],
        plan=(
            "Inst openvswitch-common [3.1.0-2] (3.1.0-2+deb12u1 Debian:12/stable [amd64])\n"
            "Inst ovn-host (23.03.1-1 Debian:12/stable [amd64])\n"
        ),
    )
    assert done.returncode == 2 and "would upgrade openvswitch-common," in done.stderr
    assert not [call for call in calls if call.startswith("install")]


def test_on_another_distribution_it_lists_what_to_install(host):
    host.run('mkdir /run/bin; for p in awk dirname; do ln -s "$(command -v $p)" /run/bin; done')
    done = host.attempt(["env", "PATH=/run/bin", TOOLS / "install-packages", "demo"])
    assert done.returncode == 2
    assert "  openvswitch-switch\n" in done.stderr and "Not found: ethtool haproxy" in done.stderr

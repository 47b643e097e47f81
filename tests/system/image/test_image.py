"""The Containerfile, built and run by a podman of the test's own, as three deployments run it."""

import json
import shlex
from pathlib import Path

import pytest

from ovn_metadata.sandbox.machine import wait
from tests import deployments
from tests.deployments import PROGRAM, SUCCESSOR
from tests.sandbox.cloud import Cloud
from tests.sandbox.nova import Nova
from tests.system.image.base import WHEELS
from tests.system.nova.conftest import host, sealed  # noqa: F401
from tests.system.systemd import debian

PODMAN = (
    "podman --root=/run/podman/root --runroot=/run/podman/run --tmpdir=/run/podman/tmp"
    " --runtime=crun --cgroup-manager=cgroupfs --events-backend=none"
)
THEIR_BIN = "/var/lib/kolla/venv/bin"
BUILD_S = 280


@pytest.fixture(scope="session")
def podman(host, need):  # noqa: F811
    need("podman", "crun")
    # podman keeps a cache in the first. crun wants a mount at the second, though it uses no cgroup.
    host.run("for each in /var/lib /sys/fs/cgroup; do mount -t tmpfs tmpfs $each; done")
    return lambda words, **options: host.run(f"{PODMAN} {words}", **options)


@pytest.fixture(scope="session")
def images(host, podman):  # noqa: F811
    """Both targets, on a base that is laid out as a deployment's Neutron image is."""
    host.run(f"install -D /dev/null /run/theirs{THEIR_BIN}/{PROGRAM}")
    path = f"{THEIR_BIN}:/usr/local/bin:/usr/sbin:/usr/bin"
    changes = f"""--change 'CMD ["kolla_start"]' --change 'ENV PATH={path}'"""
    files = f"tar -c -C {debian.ROOT} . -C /run/theirs .{THEIR_BIN}"
    host.run(f"{files} | {PODMAN} import {changes} - theirs", timeout_s=BUILD_S)
    Path("/run/pip.conf").write_text("[global]\nno-index = true\nfind-links = /run/wheels\n")
    options = f"""--layers --isolation=chroot --network=host --build-arg BASE=theirs \
        --volume {WHEELS}:/run/wheels:ro --volume /run/pip.conf:/etc/pip.conf:ro {debian.TOP}"""
    for target in ["layer", "alone"]:
        podman(f"build --target {target} --tag {target} {options}", timeout_s=BUILD_S)


@pytest.fixture(scope="session")
def guest(host, need):  # noqa: F811
    need("ovn-northd", "ovn-controller", "ethtool")
    cloud, nova = Cloud(host), Nova()
    deployments.offer_databases_over_tcp(cloud)
    yield cloud.add_guest(cloud.add_network())
    nova.stop()


def test_the_layer_keeps_the_command_of_its_base_and_the_image_alone_has_ours(podman, images):
    commands = [each["Config"]["Cmd"] for each in json.loads(podman("inspect layer alone"))]
    assert commands == [["kolla_start"], [PROGRAM]]


@pytest.mark.parametrize(
    ("name", "deployment", "image", "options"),
    [
        ("kolla", deployments.kolla(), "layer", ""),
        ("helm", deployments.helm(), "layer", "--read-only --tmpfs /tmp"),
        ("edpm", deployments.edpm(), "alone", "--user=root"),
        ("successor", deployments.edpm(SUCCESSOR), "layer", "--user=root"),
    ],
)
@pytest.mark.usefixtures("images")
def test_it_serves_also_after_a_restart(host, podman, guest, name, deployment, image, options):  # noqa: F811
    root = Path("/run", name)
    deployment.lay_out(root)
    mounts = [f"--volume={root}{path}:{path}" for path in [*deployment.volumes, *deployment.files]]
    mounts.append("--volume=/run/openvswitch:/run/openvswitch")
    container = host.spawn(
        name,
        f"""exec {PODMAN} run --rm --name {name} --privileged --network=host --cgroups=disabled \
            --volume=/run/netns:/run/netns:shared {shlex.join(mounts)} {options} \
            {image} {deployment.program} {shlex.join(deployment.flags)}""",
    )
    flags = shlex.join(deployment.tool_flags or deployment.flags)
    for _ in range(2):
        if not container.is_running():
            container.start()
        container.wait_for(lambda: guest.probe().instance == guest.instance, "the guest's answer")
        podman(f"exec {name} ovn-metadata {flags} wait {guest.port.name}")
        status = f"{PODMAN} exec {name} ovn-metadata {flags} status"
        wait(lambda status=status: host.attempt(status).returncode == 0, "a fine status")
        podman(f"exec {name} {shlex.join(deployments.running(deployment.program))}")
        podman(f"stop {name}")
        assert container.process.wait(30) == 0
        assert not host.run(["ip", "netns", "pids", guest.port.network.namespace])
    chassis = host.daemons["southbound"].row("Chassis")
    assert "neutron-metadata-proxy-networks" not in chassis["external_ids"]
    registered = host.daemons["southbound"].row("Chassis_Private")["external_ids"]
    assert ("neutron:ovn-metadata-id" in registered) == (deployment.program == PROGRAM)

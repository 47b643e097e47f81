"""Instances that Nova and the store both hold, in the words of our instance files."""

import gzip

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA ops"
PROJECT = "22222222222242228222222222222222"
VOLUME = "33333333-3333-4333-8333-333333333333"

FULL = {
    "id": "11111111-1111-4111-8111-111111111111",
    "project": PROJECT,
    "name": "Wéb 1",
    "hostname": "web1.example.org",
    "availability_zone": "rack1",
    "public_keys": {"ops": KEY},
    "meta": {"role": "db"},
    # As Latin-1, so that the bytes pass through JSON.
    "user_data": gzip.compress(b"#cloud-config\nruncmd: [date]\n", mtime=0).decode("latin-1"),
    "nics": [
        {
            "mac": "fa:16:3e:aa:00:01",
            "port": "aaaaaaaa-0000-4000-8000-000000000001",
            "addresses": ["10.0.0.11/24", "fd00::11/64"],
            "gateway": "10.0.0.1",
            "mtu": 1442,
            "dns": ["10.0.0.53", "fd00::53"],
            "routes": [{"to": "10.9.0.0/16", "via": "10.0.0.9"}],
            "bus": "pci",
            "address": "0000:00:05.0",
            "vlan": 100,
            "tags": ["front end"],
        },
    ],
    "disks": [
        {"serial": VOLUME, "bus": "pci", "address": "0000:00:06.0", "tags": ["oracledb"]},
        {"serial": "4" + VOLUME[1:], "bus": "scsi", "tags": ["logs"]},
        {"bus": "ide", "address": "0:1", "tags": ["cache"]},
        {"bus": "usb", "address": "0:1", "tags": ["stick"]},
        {"bus": "xen", "address": "51712", "path": "/dev/xvda", "tags": ["root"]},
    ],
}
BARE = {
    "id": "11111111-1111-4111-8111-222222222222",
    "project": PROJECT,
    "name": "bare",
    "hostname": "bare",
    "availability_zone": "nova",
    "nics": [
        {
            "mac": "fa:16:3e:aa:00:02",
            "port": "bbbbbbbb-0000-4000-8000-000000000002",
            "addresses": ["10.0.0.12/24"],
        }
    ],
}
USER_DATA = FULL["user_data"].encode("latin-1")

# The one whose password is posted, so that the others never change.
WINDOWS = BARE | {
    "id": "11111111-1111-4111-8111-333333333333",
    "name": "windows",
    "nics": [BARE["nics"][0] | {"port": "cccccccc-0000-4000-8000-000000000003"}],
}

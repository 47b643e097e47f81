"""Runs one of cloud-init's data sources, and prints what it made of the instance as JSON.

    python real_cloud_init.py OpenStack|Ec2|ConfigDrive DIRECTORY

It configures nothing. ConfigDrive reads the files in DIRECTORY/seed/config_drive.
"""

import importlib
import json
import logging.handlers
import sys

from cloudinit import distros, helpers

from ovn_metadata.sandbox import seal


def main(name, directory):
    seal.require()
    # Every time-out and retry is the default. EC2's source would look for Amazon's DMI and hosts.
    settings = {"Ec2": {"metadata_urls": ["http://169.254.169.254"], "strict_id": False}}
    paths = helpers.Paths({"cloud_dir": directory, "run_dir": directory})
    kind = getattr(
        importlib.import_module(f"cloudinit.sources.DataSource{name}"), f"DataSource{name}"
    )
    source = kind(
        {"datasource_list": [name, "None"], "datasource": settings},
        distros.fetch("debian")("debian", {}, paths),
        paths,
    )
    seen = logging.handlers.BufferingHandler(1000)
    seen.setLevel(logging.WARNING)
    logging.getLogger().addHandler(seen)
    if not source.get_data():
        print("null")
        return
    warnings = [record.getMessage() for record in seen.buffer]  # each makes its status "degraded"
    print(
        json.dumps(
            {
                "id": source.get_instance_id(),
                "hostname": source.get_hostname(fqdn=True)[0],
                "zone": source.availability_zone,
                "keys": source.get_public_ssh_keys(),
                "user_data": (source.get_userdata_raw() or b"").hex(),
                "parts": [
                    part.get_payload()
                    for part in source.get_userdata().walk()
                    if part.get_content_type() == "text/cloud-config"
                ],
                "network": source.network_config,
                "warnings": warnings,
                "devices": source.metadata.get("devices"),
            }
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

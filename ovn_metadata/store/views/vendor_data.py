"""The vendor data with which cloud-init reports the end of its first boot.

cloud-init has one phone_home, which is the user's, and which cannot name a link for IPv6. So the
report is a script. Without a file name it would overwrite one in the operator's vendor data.
"""

from __future__ import annotations

import json

from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.store.views.boot_report import PATH

_NAME = "zzz-ovn-metadata-report"
_SCRIPT = f"""\
#!/bin/sh
cloud=${{0%/scripts/*}}; cloud=${{cloud%/instance*}}
last=$cloud/instance/scripts/{_NAME} after_reboot=$cloud/scripts/per-boot/{_NAME}
# Vendor scripts run first. Queue up behind the user's, one of which may reboot the guest.
if [ ! -e "$cloud/instance/sem/config_scripts_user" ]; then
    [ -e "$last" ] || {{ cp -p "$0" "$last"; cp -p "$0" "$after_reboot"; }}
    exit 0
fi
"$(command -v python3 || echo /usr/libexec/platform-python)" - "$cloud" <<'END'
import http.client, pathlib, socket, sys, time, urllib.parse
form = {{"instance_id": pathlib.Path(sys.argv[1], "data/instance-id").read_text().strip()}}
for type in "ed25519", "ecdsa", "rsa":
    for path in pathlib.Path("/etc/ssh").glob("ssh_host_%s_key.pub" % type):
        form["pub_key_" + type] = path.read_bytes()
links = [name for _, name in socket.if_nameindex() if name != "lo"]
deadline = time.monotonic() + 60
while time.monotonic() < deadline:
    for host in ["{METADATA_IPV4}"] + ["{METADATA_IPV6}%" + name for name in links[:8]]:
        try:
            service = http.client.HTTPConnection(host, 80, timeout=5)
            service.request("POST", "{PATH}", urllib.parse.urlencode(form), {{
                "Host": "{METADATA_IPV4}", "Content-Type": "application/x-www-form-urlencoded"}})
            service.sock.settimeout(30)
            status = service.getresponse().status
        except (OSError, http.client.HTTPException):
            continue
        if status < 500 and status != 429:
            sys.exit(0 if status == 200 else "the boot report got HTTP status %d" % status)
        break
    time.sleep(3)
sys.exit("the metadata service did not take the boot report")
END
rm -f "$last" "$after_reboot"
"""
REPORT_BOOT = "#cloud-config-archive\n" + json.dumps([{"filename": _NAME, "content": _SCRIPT}])

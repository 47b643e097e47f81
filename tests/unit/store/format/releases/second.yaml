# The keys that the second release added. second.json is what that release served of it.
id: web2
domain: web2
hostname: web2.example.org
profiles: [shop]
public_keys: [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA]
public_keys_file: second.keys
user_data_file: second.keys
vendor_data: {cloud-init: "#!/bin/sh\ndate"}
report_boot: false
guard: {hop_limit: 1, refuse_forwarded: true}
hosts: [hv1.example.org]
nics:
  - mac: 52:54:00:00:00:01
    tap: web2-tap
    dhcp: false
    vlans: [{id: 7, addresses: 10.7.0.11/24, gateway: 10.7.0.1, dns: 10.7.0.53, mtu: 1400}, id: 8]

# Every key of the first release. first.json is what that release served of it.
format: 1
$schema: instance.schema.json
id: 11111111-1111-4111-8111-111111111111
name: Web 1
project: shop
availability_zone: rack1
public_keys: {ops: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA ops@example.org, cut: ssh-rsa AAAA}
meta: {role: db, version: 1.10}
user_data: |
  #cloud-config
  packages: [nginx]
vendor_data: {site: berlin, racks: [1, 2]}
nics:
  - mac: FA-16-3E-00-00-01
    port: web1-eth0
    addresses: [10.0.0.11/24, fd00::11/64]
    gateway: [10.0.0.1, fe80::1]
    dns: [10.0.0.53]
    routes: [{to: 10.1.0.0/16, via: 10.0.0.2}]
    mtu: 1442
    bus: pci
    address: "0000:00:05.0"
    devname: eth0
    vlan: 100
    vf_trusted: true
    tags: [frontend]
  - mac: fa:16:3e:00:00:02
    addresses: 10.2.0.11
    macvtap: {link: eth0, mode: bridge, queues: 2, vhost: true}
disks:
  - {serial: vol-2352423, bus: scsi, address: "1:0:2:0", path: /dev/sda, tags: [oracledb]}

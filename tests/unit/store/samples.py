ID = "1111aaaa-1111-4111-8111-11111111beef"
PORT = "0788a5dd-b794-5185-9e36-cfb333aa098c"
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43
OTHER_KEY = KEY[:-4] + "BBBB"

WEB1 = f"""\
# The shop's front end.
id: {ID}
name: web1
project: "2222222222224222822222222222abcd"
hostname: web1.example.org
availability_zone: rack1
public_keys: {{ops: {KEY} ops@example.org}}
meta: {{role: db}}
user_data: |
  #cloud-config
  motd: grüß dich
nics:
  - mac: fa:16:3e:00:00:01   # uplink
    port: {PORT}
    addresses: [10.0.0.11/24]
    gateway: 10.0.0.1
    bus: pci
    address: "0000:00:05.0"
    tags: [frontend]
  - mac: fa:16:3e:00:00:02
    macvtap: {{link: eth0, mode: bridge, queues: 2}}
disks:
  - {{serial: vol-1, bus: scsi, address: "1:0:2:0", tags: [oracledb]}}  # fast

# The end.
"""

DOMAIN = f"""\
<domain type='kvm' id='7'>
  <name>web1</name>
  <uuid>{ID}</uuid>
  <sysinfo type='smbios'><system><entry name='product'>OpenStack Nova</entry></system></sysinfo>
  <os><type arch='x86_64' machine='pc'>hvm</type><smbios mode='sysinfo'/></os>
  <devices>
    <disk type='file' device='disk'>
      <source file='/var/lib/libvirt/images/web1.qcow2'/>
      <target dev='vda' bus='virtio'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x0a' function='0x0'/>
    </disk>
    <disk type='block' device='disk'>
      <target dev='sdc' bus='scsi'/>
      <serial>vol-1</serial>
      <address type='drive' controller='1' bus='0' target='2' unit='0'/>
    </disk>
    <disk type='file' device='cdrom'>
      <target dev='hda' bus='ide'/>
      <address type='drive' controller='0' bus='0' target='0' unit='0'/>
    </disk>
    <interface type='bridge'>
      <mac address='fa:16:3e:00:00:01'/>
      <source bridge='br-int'/>
      <virtualport type='openvswitch'><parameters interfaceid='{PORT}'/></virtualport>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x05' function='0x0'/>
    </interface>
    <interface type='direct'>
      <mac address='fa:16:3e:00:00:02'/>
      <source dev='eth0' mode='bridge'/>
      <driver name='vhost' queues='2'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x06' function='0x0'/>
    </interface>
  </devices>
</domain>
"""

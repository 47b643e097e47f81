#cloud-config
# bootcmd runs at every boot, before disks are formatted and mounted.
bootcmd:
  - /usr/local/bin/ovn-metadata-tag-devices || true
write_files:
  - path: /etc/udev/rules.d/90-ovn-metadata-hotplug.rules
    content: |
      # Read the role tags again when a NIC or disk comes or goes. A rule may not use the network
      # or take long, so a service does the work.
      ACTION=="add|remove", SUBSYSTEM=="net|block", DEVPATH!="/devices/virtual/*", \
        ENV{DEVTYPE}!="partition", RUN+="/bin/systemctl --no-block restart ovn-metadata-tag-devices.service"
  - path: /etc/systemd/system/ovn-metadata-tag-devices.service
    content: |
      [Unit]
      Description=Role tags for NICs and disks
      Wants=network-online.target
      After=network-online.target
      StartLimitIntervalSec=0

      [Service]
      # The metadata may lag behind a hotplug: Nova caches it for 15 seconds.
      ExecStart=/usr/local/bin/ovn-metadata-tag-devices --follow 60

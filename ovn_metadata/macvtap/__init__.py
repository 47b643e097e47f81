"""Makes macvtap NICs and hands them to QEMU. It has no part in serving."""

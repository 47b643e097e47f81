"""libvirt's domains."""

"""The registry of backends. It lies this low because the options have to know the names."""

REMOTE = "answers signed requests at nova_metadata_host, and wants each instance's project"
IN_THE_PROXY = "reads instance_dir as the proxy's user"

# Its name in [metadata] backend is its folder in proxy/backends/, which has a DESCRIPTOR.
BACKENDS = {
    "nova": REMOTE,
    "local": IN_THE_PROXY,
}

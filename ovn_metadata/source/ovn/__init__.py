"""The source that reads OVN's bindings: the networks that have a guest here."""

from ovn_metadata.datapath.parts import Parts
from ovn_metadata.source.base import Publisher, Source


def make(parts: Parts) -> tuple[Source, Publisher]:
    """Return the source, and the publisher that writes our chassis rows."""
    from ovn_metadata.ovn.southbound.bindings import Replica
    from ovn_metadata.ovn.southbound.chassis import Registration
    from ovn_metadata.source.ovn.last_bindings import LastBindings
    from ovn_metadata.source.ovn.source import OvnSource

    def on_change() -> None:
        registration.wake()
        parts.wake()

    def instance_of_port(port: str) -> tuple[str, str] | str:
        instance = instances.by_port(port)
        return (
            (instance.id, instance.project) if instance else instances.why_pending(("port", port))
        )

    config, vswitch, instances = parts.config, parts.vswitch, parts.instances
    replica = Replica(config.southbound, on_change)
    registration = Registration(
        replica.database,
        lambda: (vswitch.system_id, vswitch.integration_bridge),
        config,
        parts.wake,
    )
    last_bindings = LastBindings(config.state.last_bindings)
    source = OvnSource(replica, vswitch, last_bindings, instance_of_port, parts.wake)
    parts.databases["southbound"] = replica.database
    instances.subscribe(lambda _: source.instance_files_changed())
    parts.at_start.append(registration.start)
    return source, registration

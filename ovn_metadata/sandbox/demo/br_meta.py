"""What the demos of the flow and bridge datapaths share."""

from ovn_metadata.sandbox.demo.narrator import Narrator


def show_meta_ips(narrator: Narrator) -> None:
    narrator.say("Each port has a Meta IP that is unique on this host. One haproxy serves all.")
    narrator.run("ovs-vsctl --columns=external_ids list Interface | grep -o 'lease:[0-9.]*' | sort")
    narrator.run("ip netns | grep -o 'ovn-metadata-[^ ]*'")

"""The registry of datapaths. It lies this low because the options have to know the names."""

# By its name in [metadata] datapaths: its folder in ovn_metadata/datapath/, which has a DESCRIPTOR.
DATAPATHS = {
    "namespace": "namespace",
    "flow": "flow",
    "bridge": "ovs_bridge",
    "macvtap": "macvtap",
    "tap": "tap",
}

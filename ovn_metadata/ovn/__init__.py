"""The rows of OVN's two databases that we read and write."""

# The key of a port's external ids in which northbound management copies its dynamic addresses.
DYNAMIC_ADDRESSES = "ovn-metadata:addresses"

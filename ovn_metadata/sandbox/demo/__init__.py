"""`ovn-metadata demo`: one story, told in the topology of whichever datapath is chosen."""

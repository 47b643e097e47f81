"""`ovn-metadata demo`: one story, told on whichever datapath is chosen."""

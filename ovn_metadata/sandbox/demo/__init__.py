"""`ovn-metadata demo`: one story, told in the scenery of whichever datapath is chosen."""

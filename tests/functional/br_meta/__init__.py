"""The two datapaths that go through br-meta."""

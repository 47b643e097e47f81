"""What the flow and bridge datapaths share: br-meta, its Meta IPs and its flows."""

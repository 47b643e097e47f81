"""The hops of a request that differ by datapath or backend."""

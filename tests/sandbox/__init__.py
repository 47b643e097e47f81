"""What tests and benchmarks need of the sandbox, and the demo does not."""

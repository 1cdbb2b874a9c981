"""What the kernel and rdma-core agree on: the layouts of commands and rings, and their numbers."""

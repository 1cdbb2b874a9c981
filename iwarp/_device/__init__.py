"""The RDMA device that `iwarp run` gives to other programs. docs/architecture.md explains it."""

"""The connection manager, behind /dev/infiniband/rdma_cm."""

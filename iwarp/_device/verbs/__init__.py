"""The objects behind /dev/infiniband/uverbs0."""

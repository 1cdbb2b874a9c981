"""The data path of an established connection. There are two, with one interface."""

"""What the pytest plugin, `_iwarp_pytest`, loads once a test asks for one of its fixtures."""

"""Every layer of the tests' networks, in each layout and pass."""

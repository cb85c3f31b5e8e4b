"""The references, generators, checks and mocks. The references share no code with the package."""

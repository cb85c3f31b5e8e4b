"""What every operation promises. Each test runs for each row of `tests.support.operations.OPERATIONS`."""

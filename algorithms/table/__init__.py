"""The `run-table` command: trains algorithms x datasets x seeds, and tabulates the results."""

"""One self-contained script for each algorithm."""

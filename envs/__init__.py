"""The toy maze, and logged transitions together with the means to roll a policy out and score it."""

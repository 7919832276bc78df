"""The commands that need no training: inspect-data, score-policy and export-policy."""

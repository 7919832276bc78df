"""`run-table`, with d3rlpy's TD3+BC as the further baseline "d3rlpy"."""

from pathlib import Path

from algorithms.table import command, jobs

BASELINES = jobs.BASELINES | {"d3rlpy": Path(__file__).with_name("peer.py")}

if __name__ == "__main__":
    command.main(BASELINES)

"""The commands that are timed exist and accept their flags. Their times are not checked."""

import shlex
from importlib import import_module
from pathlib import Path

import pytest
import tyro

from envs import datasets
from experiments import command_times


def test_the_logs_load_as_episodes_with_history():
    command_times.write_logs(Path("logs.csv"), 7000)
    dataset = datasets.load("logs.csv")
    assert dataset.start_rows.tolist() == [0, 2999, 5998]  # An episode's last row is only a next observation.
    assert dataset.lag_count > 0


@pytest.mark.parametrize("command", command_times.COMMANDS)
def test_each_command_parses(command):
    name, *flags = shlex.split(command)
    module = import_module(name)
    assert isinstance(tyro.cli(module.Args, args=flags), module.Args)


def test_the_table_has_a_cost_for_each_size(capsys):
    command_times.main((200, 400), ("envs.commands.inspect_data logs.csv",))
    header, _, row = capsys.readouterr().out.strip().splitlines()
    assert header.count(" rows") == row.count(" GB") == 2

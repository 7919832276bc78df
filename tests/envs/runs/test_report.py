"""The printed summary and the figure of a grid."""

from pathlib import Path

import numpy as np
from conftest import save_random_dataset
from matplotlib.figure import Figure

from envs import datasets
from envs.runs import report


def test_seeds_are_pooled_and_every_other_flag_has_its_own_line_and_curve(monkeypatch, capsys):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    labels = [{"seed": seed, "tau": tau} for seed in (0, 2) for tau in (0.1, 0.5)]
    rows = []
    for step in (10, 20):
        for index, flags in enumerate(labels):
            metrics = {"q": flags["tau"] * step + flags["seed"], "late_metric": None if step == 10 else 1.0}
            rows.append({"run": index, "alpha": None} | flags | {"step": step, "diverged": False} | metrics)
    report.report_training(datasets.load(save_random_dataset()), rows, labels, Path())

    assert capsys.readouterr().out.splitlines() == ["tau 0.1: q 3 (std 1.4)", "tau 0.5: q 11 (std 1.4)"]
    panels = {axes.get_title(): axes for axes in figures[0].axes}
    assert list(panels) == ["q", "late metric"]
    assert [line.get_label() for line in panels["q"].lines] == ["tau 0.1", "tau 0.5"]
    np.testing.assert_allclose([line.get_ydata() for line in panels["q"].lines], [[2, 3], [6, 11]])

"""Loads logged data as validated transitions, with their scaling and an env to evaluate in."""

from envs.datasets.dataset import Dataset
from envs.datasets.loading import load
from envs.datasets.scaled_data import ScaledData, Window
from envs.datasets.transitions import Transitions
from envs.support import fit_support

__all__ = ["fit_support", "Dataset", "ScaledData", "Transitions", "Window", "load"]

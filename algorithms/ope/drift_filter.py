"""Predicts the next observation of a plant with dead time and a drifting, unlogged load.

A feedback controller moves its action against the load, so the levels of the logged signals are confounded: a high
action goes with a low load, and appears to do nothing. Differencing removes a load that drifts slowly, and a long
autoregression absorbs the noise that remains. This is the prediction-error method with an ARIX model (Ljung, 1999):

    obs[t + 1] - obs[t] = sum over lags k of W[k] (signals[t - k] - signals[t - k - 1]) + white noise

The signals are the observation and the action, their squares, and the neural model's predicted change. The last two
kinds carry any nonlinearity. Each observation keeps only the signals that significantly improve its prediction, so an
exogenous one, such as a setpoint, does not respond to the policy.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import chdtri

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)  # Candidate lag counts. The last limits the dead time.
MAX_FEATURE_COUNT = 1024  # Lags times signals: fitting costs its square.
MAX_ROW_COUNT = 50_000  # More rows narrow the interval, and take longer to fit.
MIN_ROWS_PER_FEATURE = 5  # With fewer, the significance tests are unreliable.
SIGNIFICANCE_LEVEL = 1e-4  # Higher keeps weaker effects, and more spurious ones.
RIDGE = 1e-9  # Relative to a feature's variance. It only keeps collinear features solvable.


class DriftFilter(NamedTuple):
    weights: np.ndarray  # (members, lags, signals, observations); the newest lag comes first.
    square_limit: np.ndarray  # The largest logged square of each column, beyond which the filter is linear.
    logged_differences: np.ndarray  # (rows, signals); zero at each episode's first row.

    @property
    def order(self) -> int:
        return self.weights.shape[1]

    @property
    def is_column_used(self) -> np.ndarray:
        """For each observation and action, whether some prediction reads it."""
        return np.count_nonzero(self.weights[:, :, : len(self.square_limit)], axis=(0, 1, 3)) > 0

    @property
    def is_neural_signal_used(self) -> bool:
        return bool(self.weights[:, :, 2 * len(self.square_limit) :].any())

    def predict_change(self, differences: np.ndarray) -> np.ndarray:
        """Map (members, batch, lags, signals) to (members, batch, observations)."""
        flat_weights = self.weights.reshape(len(self.weights), -1, self.weights.shape[-1])
        return differences.reshape(*differences.shape[:2], -1) @ flat_weights

    def predict_logged_change(self, rows: np.ndarray, step_indices: np.ndarray) -> np.ndarray:
        """Each member's prediction at logged rows. Lags from before an episode's start count as zero."""
        lags = np.arange(self.order)
        differences = self.logged_differences[np.maximum(rows[:, None] - lags, 0)]
        is_in_episode = lags <= step_indices[rows, None]
        return self.predict_change((differences * is_in_episode[..., None])[None])


class Structure(NamedTuple):
    """The regressors of one observation."""

    signals: tuple[int, ...]
    order: int


class LagRegression(NamedTuple):
    """The sufficient statistics of least squares on every lag of every signal, for each fold."""

    gram: np.ndarray  # (folds, features, features), where feature = lag * signal_count + signal.
    moment: np.ndarray  # (folds, features, observations)
    target_squares: np.ndarray  # (folds, observations)
    row_count: int
    signal_count: int

    def merge_folds(self, is_included: np.ndarray) -> "LagRegression":
        sums = [array[is_included].sum(axis=0, keepdims=True) for array in self[:3]]
        return self._replace(gram=sums[0], moment=sums[1], target_squares=sums[2])

    def get_features(self, structure: Structure) -> np.ndarray:
        lag_offsets = self.signal_count * np.arange(structure.order)
        return np.add.outer(lag_offsets, np.array(structure.signals, int)).ravel()

    def solve(self, structure: Structure, output: int) -> np.ndarray:
        """The coefficients of `get_features(structure)`, once the folds are merged."""
        features = self.get_features(structure)
        gram = self.gram[0][np.ix_(features, features)]
        gram[np.diag_indices_from(gram)] += RIDGE * (gram.diagonal() + 1)
        return cho_solve(cho_factor(gram), self.moment[0, features, output])

    def compute_deviance(self, structure: Structure, output: int) -> float:
        """-2 log likelihood under Gaussian noise, up to a constant."""
        total = self.target_squares[0, output]
        explained = self.solve(structure, output) @ self.moment[0, self.get_features(structure), output]
        return self.row_count * float(np.log(max(total - explained, 0) + RIDGE * (total + RIDGE)))


def compute_signals(columns: np.ndarray, predicted_change: np.ndarray, square_limit: np.ndarray) -> np.ndarray:
    """`columns` are the standardised observation and action."""
    return np.concatenate([columns, np.minimum(np.square(columns), square_limit), predicted_change], axis=-1)


def list_orders(step_indices: np.ndarray, signal_count: int, max_feature_count: int) -> list[int]:
    """The orders that the episodes' lengths, the number of rows and `max_feature_count` allow."""
    feature_limit = min(max_feature_count, len(step_indices) / MIN_ROWS_PER_FEATURE)
    median_step = np.median(step_indices)
    return [order for order in ORDERS if order * signal_count <= feature_limit and order <= median_step]


def build_regression(
    differences: np.ndarray, change: np.ndarray, rows_by_fold: list[np.ndarray], order: int
) -> LagRegression:
    grams = []
    moments = []
    target_squares = []
    for rows in rows_by_fold:
        features = differences[rows[:, None] - np.arange(order)].reshape(-1, order * differences.shape[1])
        features = features.astype(float)
        targets = change[rows].astype(float)
        grams.append(features.T @ features)
        moments.append(features.T @ targets)
        target_squares.append(np.square(targets).sum(axis=0))
    row_count = sum(map(len, rows_by_fold))
    return LagRegression(np.array(grams), np.array(moments), np.array(target_squares), row_count, differences.shape[1])


def select_order(regression: LagRegression, signals: tuple[int, ...], output: int, orders: list[int]) -> Structure:
    """By Akaike's criterion."""

    def compute_criterion(structure: Structure) -> float:
        return regression.compute_deviance(structure, output) + 2 * structure.order * len(signals)

    return min((Structure(signals, order) for order in orders), key=compute_criterion)


def compute_signal_evidence(regression: LagRegression, structure: Structure, signal: int, output: int) -> float:
    """The likelihood-ratio statistic for the lags of `signal`, over its critical value: significant above 1."""
    others = tuple(other for other in structure.signals if other != signal)
    without_signal = regression.compute_deviance(Structure(others, structure.order), output)
    with_signal = regression.compute_deviance(Structure((*others, signal), structure.order), output)
    return (without_signal - with_signal) / chdtri(structure.order, SIGNIFICANCE_LEVEL)


def select_structure(regression: LagRegression, output: int, column_count: int, orders: list[int]) -> Structure:
    """Drop the insignificant linear signals, weakest first, and then add the significant nonlinear ones."""
    structure = select_order(regression, tuple(range(column_count)), output, orders)
    evidence = {
        signal: compute_signal_evidence(regression, structure, signal, output)
        for signal in structure.signals
        if signal != output
    }
    for signal in sorted(evidence, key=evidence.__getitem__):
        if compute_signal_evidence(regression, structure, signal, output) < 1:
            structure = structure._replace(signals=tuple(other for other in structure.signals if other != signal))
    structure = select_order(regression, structure.signals, output, orders)

    squares = [column_count + signal for signal in structure.signals]
    neural_signal = 2 * column_count + output
    for signal in (*squares, neural_signal):
        if compute_signal_evidence(regression, structure, signal, output) > 1:
            structure = structure._replace(signals=(*structure.signals, signal))
    return select_order(regression, structure.signals, output, orders)


def fit_drift_filter(
    columns: np.ndarray,
    change: np.ndarray,
    held_out_change: np.ndarray,
    step_indices: np.ndarray,
    terminal: np.ndarray,
    folds: np.ndarray,
    member_count: int,
    max_feature_count: int = MAX_FEATURE_COUNT,
) -> DriftFilter | None:
    """Fit member m without the rows of fold m. Returns None if the log is too short or too wide for any order.

    Each array has a row for each transition. `change` is the next observation less the observation, and
    `held_out_change` is its prediction by a neural model that was not trained on that row.
    """
    column_count = columns.shape[1]
    obs_size = change.shape[1]
    signal_count = 2 * column_count + obs_size
    orders = list_orders(step_indices, signal_count, max_feature_count)
    if not orders:
        return None
    square_limit = np.square(columns).max(axis=0)
    signals = compute_signals(columns, held_out_change, square_limit)
    differences = np.diff(signals, axis=0, prepend=signals[:1]) * (step_indices > 0)[:, None]

    rows = np.flatnonzero((step_indices >= orders[-1]) & ~terminal)
    rows = np.random.default_rng(0).permutation(rows)[:MAX_ROW_COUNT]
    rows_by_fold = [rows[folds[rows] == fold] for fold in range(member_count)]
    regression = build_regression(differences, change, rows_by_fold, orders[-1])
    all_folds = regression.merge_folds(np.ones(member_count, bool))
    structures = [select_structure(all_folds, output, column_count, orders) for output in range(obs_size)]

    weights = np.zeros((member_count, orders[-1] * signal_count, obs_size), np.float32)
    longest_order = 1
    for member in range(member_count):
        training_folds = regression.merge_folds(np.arange(member_count) != member)
        for output, structure in enumerate(structures):
            # Too few lags bias every member alike, so half of the members take the next longer order.
            order = orders[min(orders.index(structure.order) + member % 2, len(orders) - 1)]
            member_structure = structure._replace(order=order)
            features = regression.get_features(member_structure)
            weights[member, features, output] = training_folds.solve(member_structure, output)
            longest_order = max(longest_order, order)
    weights = weights.reshape(member_count, -1, signal_count, obs_size)[:, :longest_order].copy()
    return DriftFilter(weights, square_limit, differences)

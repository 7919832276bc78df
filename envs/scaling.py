"""The map between the data's units and the networks' units."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from envs.history import HistoryEncoder, backfill_history

HISTORY_PREFIX = "history_"  # Of the names of a HistoryEncoder's tensors.


class Scaling(NamedTuple):
    """Standardises observations, maps actions to [-1, 1], and encodes the history where there is one."""

    obs_mean: np.ndarray  # Float64 where the observations are.
    obs_std: np.ndarray
    action_low: np.ndarray
    action_high: np.ndarray
    obs_names: tuple[str, ...] = ()  # The columns, in order, where the data named them.
    action_names: tuple[str, ...] = ()
    history_encoder: HistoryEncoder | None = None
    max_action_change: np.ndarray | None = None  # For one step, in the data's units. It needs a history_encoder.

    @property
    def obs_dtype(self) -> np.dtype:
        """The precision in which raw observations must arrive."""
        return np.promote_types(self.obs_mean.dtype, np.float32)

    @property
    def lag_count(self) -> int:
        return 0 if self.history_encoder is None else self.history_encoder.lag_count

    @property
    def obs_lag_count(self) -> int:
        """The `history` setting: 0 where only the previous action is kept, for `max_action_change`."""
        if self.history_encoder is None or len(self.history_encoder.std) == len(self.action_low):
            return 0
        return self.lag_count

    @property
    def network_obs_size(self) -> int:
        feature_count = 0 if self.history_encoder is None else self.history_encoder.feature_count
        return len(self.obs_mean) + feature_count

    def scale_obs(self, obs: np.ndarray) -> np.ndarray:
        """Standardise the current observation. `compute_network_obs` adds the history."""
        scaled = (obs - self.obs_mean) / self.obs_std
        return scaled.astype(np.float32, copy=False)

    def unscale_obs(self, obs: np.ndarray) -> np.ndarray:
        return obs * self.obs_std + self.obs_mean

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        scaled = 2 * (action - self.action_low) / (self.action_high - self.action_low) - 1
        return scaled.clip(-1, 1)

    def unscale_action(self, action: np.ndarray) -> np.ndarray:
        unscaled = self.action_low + (action + 1) / 2 * (self.action_high - self.action_low)
        return unscaled.clip(self.action_low, self.action_high)

    def compute_network_obs(self, obs: np.ndarray, history: np.ndarray) -> np.ndarray:
        """The network's input for a raw observation and its raw history of `lag_count` rows."""
        scaled_obs = self.scale_obs(np.asarray(obs, self.obs_dtype))
        if self.history_encoder is None:
            return scaled_obs
        obs_size = len(self.obs_mean)
        past_obs = self.scale_obs(history[..., :obs_size].astype(self.obs_dtype))
        past_actions = self.scale_action(history[..., obs_size:].astype(np.float32))
        scaled_history = np.concatenate([past_obs, past_actions], axis=-1)
        if np.isnan(scaled_history).any():
            typical_action = self.history_encoder.predict_previous_action(scaled_obs, len(self.action_low))
            current_row = np.concatenate([scaled_obs, typical_action], axis=-1)
            extended_history = np.concatenate([scaled_history, current_row[..., None, :]], axis=-2)
            scaled_history = backfill_history(extended_history)[..., :-1, :]
        return self.history_encoder.encode(scaled_obs, scaled_history)

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Every array, under its name in a policy file. The column names are left out."""
        tensors = {"obs_std": self.obs_std, "action_low": self.action_low, "action_high": self.action_high}
        if self.history_encoder is not None:
            tensors |= {HISTORY_PREFIX + name: array for name, array in self.history_encoder._asdict().items()}
        if self.max_action_change is not None:
            tensors["max_action_change"] = self.max_action_change
        tensors = {name: np.ascontiguousarray(array, np.float32) for name, array in tensors.items()}
        return {"obs_mean": np.ascontiguousarray(self.obs_mean, self.obs_dtype)} | tensors

    def compute_checksum(self, initial_value: int = 0) -> int:
        return zlib.crc32(b"".join(array.tobytes() for array in self.to_tensors().values()), initial_value)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> "Scaling":
        """The inverse of `to_tensors`. Other keys are ignored."""
        history_encoder = None
        if any(name.startswith(HISTORY_PREFIX) for name in tensors):
            history_encoder = HistoryEncoder(*(tensors[HISTORY_PREFIX + name] for name in HistoryEncoder._fields))
        return cls(
            tensors["obs_mean"],
            tensors["obs_std"],
            tensors["action_low"],
            tensors["action_high"],
            history_encoder=history_encoder,
            max_action_change=tensors.get("max_action_change"),
        )


def compute_input_conversion(old_scaling: Scaling, new_scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and offset for which `old_network_obs = new_network_obs @ matrix + offset`.

    A combination of lags that the new encoder drops takes its mean in the new data, given the observation.
    Raises ValueError if the old network reads inputs that the new one lacks.
    """
    obs_size = len(old_scaling.obs_mean)
    if obs_size != len(new_scaling.obs_mean):
        raise ValueError(f"the policy has {obs_size} observations, but the data has {len(new_scaling.obs_mean)}")
    # The conversion is affine, so its values at the origin and at the unit vectors determine it.
    input_size = new_scaling.network_obs_size
    new_inputs = np.eye(input_size + 1, input_size, k=-1)
    column_gain, column_offset = compute_column_conversion(old_scaling, new_scaling)
    old_inputs = new_inputs[:, :obs_size] * column_gain[:obs_size] + column_offset[:obs_size]
    old_encoder = old_scaling.history_encoder
    if old_encoder is not None and old_encoder.feature_count:
        column_count = len(old_encoder.std)
        new_lags = decode_lags(new_scaling, new_inputs, old_encoder.lag_count, column_count)
        old_lags = new_lags * column_gain[-column_count:] + column_offset[-column_count:]
        old_inputs = old_encoder.encode(old_inputs, old_lags)
    offset = old_inputs[0]
    return old_inputs[1:] - offset, offset


def compute_column_conversion(old_scaling: Scaling, new_scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """For each observation and then each action, the gain and offset from the new scaled value to the old."""

    def get_centre_and_unit(scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
        half_range = (scaling.action_high.astype(float) - scaling.action_low) / 2
        return np.append(scaling.obs_mean, scaling.action_low + half_range), np.append(scaling.obs_std, half_range)

    old_centre, old_unit = get_centre_and_unit(old_scaling)
    new_centre, new_unit = get_centre_and_unit(new_scaling)
    return new_unit / old_unit, (new_centre - old_centre) / old_unit


def decode_lags(scaling: Scaling, network_obs: np.ndarray, lag_count: int, column_count: int) -> np.ndarray:
    """Invert the history encoder, for the newest `lag_count` rows and the last `column_count` columns."""
    encoder = scaling.history_encoder
    if encoder is None or not encoder.feature_count or encoder.lag_count < lag_count or len(encoder.std) < column_count:
        raise ValueError(
            f"the policy reads {lag_count} lags of history, which the data was not loaded with; "
            f"set `history = {lag_count}` in the TOML file"
        )
    obs, features = np.split(network_obs, [len(scaling.obs_mean)], axis=1)
    residual = features @ np.linalg.pinv(encoder.whitening.astype(float))
    lags = encoder.predict_lags(obs) + residual.reshape(-1, *encoder.mean.shape) * encoder.std
    return lags[:, -lag_count:, -column_count:]

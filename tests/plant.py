"""Small logged processes for the loader's tests, with the transitions that they truly made."""

from pathlib import Path

import numpy as np
import pandas as pd

TIME_LIMIT = 20
OBS_COLUMNS = ["obs_0", "obs_1"]
NEXT_OBS_COLUMNS = ["next_obs_0", "next_obs_1"]
COLUMNS = ["episode", "step", *OBS_COLUMNS, "action_0", "reward", *NEXT_OBS_COLUMNS, "terminated", "truncated"]


def create_log(seed=0, episodes=12, trips=0.3):
    """One row a step. A share `trips` of the episodes terminates early, and the others reach the time limit."""
    rng = np.random.default_rng(seed)
    rows = []
    for episode in range(episodes):
        length = rng.integers(2, TIME_LIMIT - 4) if rng.random() < trips else TIME_LIMIT
        obs = rng.uniform(-20, 20, 2).round(3)
        for step in range(length):
            action = round(rng.uniform(-1, 1), 3)
            next_obs = (obs + [0.5 * action, rng.normal(0, 0.2)]).round(3)
            reward = round(rng.uniform(1, 2), 3)
            terminated = step == length - 1 and length < TIME_LIMIT
            truncated = step == length - 1 and length == TIME_LIMIT
            rows.append((episode, step, *obs, action, reward, *next_obs, terminated, truncated))
            obs = next_obs
    return pd.DataFrame(rows, columns=COLUMNS)


def create_stream(row_count=400, seed=0, start="2026-03-01", period="1min", level=0.0):
    """One long episode of a stable process around `level`, with a `time` column and a cost as its reward."""
    rng = np.random.default_rng(seed)
    action = rng.uniform(-1, 1, row_count).round(3)
    obs = np.zeros((row_count + 1, 2))
    for step in range(row_count):
        obs[step + 1] = (0.95 * obs[step] + [0.3 * action[step], rng.normal(0, 0.2)]).round(3)
    frame = pd.DataFrame({"time": pd.date_range(start, periods=row_count, freq=period)})
    frame[OBS_COLUMNS] = (level + obs[:-1]).round(3)
    frame[NEXT_OBS_COLUMNS] = (level + obs[1:]).round(3)
    return frame.assign(action_0=action, reward=-np.abs(obs[1:, 0]), terminated=False)


def hide_successors(frame):
    """The log as most loggers write it: with neither next observations nor timeouts."""
    return frame.drop(columns=[*NEXT_OBS_COLUMNS, "truncated"], errors="ignore")


def replace_steps_with_times(frame):
    """The log with text for its episode ids, and rows 10 s apart in episodes that start hourly."""
    times = pd.Timestamp("2026-03-01") + pd.to_timedelta(frame.episode * 3600 + frame.step * 10, "s")
    return frame.assign(episode=[f"run-{episode}" for episode in frame.episode], timestamp=times).drop(columns="step")


def to_arrays(frame, *extra_keys):
    """The observations, actions and rewards, and the arrays `extra_keys`."""
    arrays = {name: frame[name].to_numpy() for name in frame}
    arrays["obs"] = frame[OBS_COLUMNS].to_numpy()
    arrays["next_obs"] = frame[NEXT_OBS_COLUMNS].to_numpy()
    arrays["action"] = frame[["action_0"]].to_numpy()
    arrays["done"] = arrays["terminated"] | arrays.get("truncated", False)
    return {key: arrays[key] for key in ("obs", "action", "reward", *extra_keys)}


def write_text(text, name="log.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def stack_transitions(obs, action, reward, next_obs, terminal):
    """A terminal row's next observation means nothing, so it is left out of comparisons."""
    return np.column_stack([obs, action, reward, np.where(terminal[:, None], 0, next_obs), terminal]).astype("f")


def assert_has_transitions(dataset, frame, in_order=True):
    actual = stack_transitions(*dataset.transitions)
    expected = stack_transitions(*to_arrays(frame, "next_obs", "terminated").values())
    if not in_order:
        actual = actual[np.lexsort(actual.T)]
        expected = expected[np.lexsort(expected.T)]
    np.testing.assert_array_equal(actual, expected)

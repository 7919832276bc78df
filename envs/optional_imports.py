"""Imports the simulators and the video encoder on demand, as they are slow to import and may not be installed."""

import io
import sys
from contextlib import redirect_stderr
from importlib import import_module
from types import ModuleType

import gymnasium as gym


def import_optional(module_name: str, purpose: str) -> ModuleType:
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise ValueError(f"{purpose} needs the `sim` extra: pip install 'pvp-offline-rl[sim]' ({error})") from error


def is_registered(env_id: str) -> bool:
    """Whether Gymnasium knows `env_id`, once the robotics envs have been registered if necessary."""
    if env_id not in gym.registry and ":" not in env_id:
        with redirect_stderr(io.StringIO()) as notice:
            import_optional("gymnasium_robotics", f"Gymnasium has no {env_id}, and looking among the robotics envs")
        if env_id in notice.getvalue():  # The import prints a notice that concerns only a few envs.
            print(notice.getvalue(), end="", file=sys.stderr)
    return env_id in gym.registry


def import_env_modules(env_id: str) -> None:
    """Import the env's code, and configure MuJoCo if that code uses it."""
    module_name, _, name = env_id.rpartition(":")
    if module_name:
        import_module(module_name)
    if is_registered(env_id) or name in gym.registry:
        entry_point = gym.spec(name).entry_point
        if isinstance(entry_point, str):
            if entry_point.startswith("gymnasium.envs.mujoco"):
                import_optional("mujoco", "MuJoCo")
            import_module(entry_point.partition(":")[0])
    mujoco = sys.modules.get("mujoco")
    if mujoco is not None:
        mujoco.set_mju_user_warning(lambda _: None)  # Otherwise it writes MUJOCO_LOG.TXT into the working directory.
        # Robotics 1.4.2 compares joint types with NumPy integers, which MuJoCo 4.2's enum never equals.
        mujoco.mjtJoint.__eq__ = lambda joint_type, other: int(joint_type) == other

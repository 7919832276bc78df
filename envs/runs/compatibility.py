"""Decides whether a stored run can be resumed by this code, with these flags and this data."""

import shlex
from pathlib import Path
from typing import Any

from envs.runs.config import PACKAGE, Config
from envs.runs.flags import format_arguments, get_changed_flags

# Entries that may change on resuming. Checksums stand for the paths, and the code is compared separately.
MUTABLE_ENTRIES = {"dataset", "steps", "out", "resume", "init", "track"}
CODE_ENTRIES = {"format_version", "script", "is_stock_script", "versions"}
VALUE_FLAGS = ("prior_mean", "prior_std")  # Their stored values hold only for the stored data and discount.
FORMAT_2_SCRIPTS = {  # The checksums of release 0.5.0's scripts. Earlier releases stored other states.
    "pvp_td3": 1049023064,
    "pvp_sac": 3193716152,
    "td3": 2282769434,
    "sac": 523443556,
    "gp_pvp": 3293726486,
    "policy_evaluation": 928069575,
}
BASE_CHANGES = "batches and noise come from another random stream, and the metric `q` is a mean over fixed rows"
PVP_CHANGES = f"{BASE_CHANGES}. Without pseudo-actions, `q` and `value` are the posterior's"
FORMAT_2_CHANGES = {
    "pvp_td3": PVP_CHANGES,
    "pvp_sac": PVP_CHANGES,
    "td3": BASE_CHANGES,
    "sac": BASE_CHANGES,
    "gp_pvp": "batches come from another random stream",
    "policy_evaluation": "batches come from another random stream, and estimates from this release's estimator",
}


def get_release(config: Config) -> str | None:
    return config.get("versions", {}).get(PACKAGE)


def is_format_2_script(config: Config) -> bool:
    return config["format_version"] == 2 and config["script"] == FORMAT_2_SCRIPTS.get(config["algorithm"])


def is_same_or_upgraded_code(stored: Config, current: Config) -> bool:
    """True for the same script, and for a stock script that another release has replaced."""
    if stored.get("script") == current["script"]:
        return True
    if stored["algorithm"] != current["algorithm"] or not current["is_stock_script"]:
        return False
    is_other_release = get_release(stored) != get_release(current)
    return is_format_2_script(stored) or (stored.get("is_stock_script", False) and is_other_release)


def find_conflicts(stored: Config, current: Config) -> list[str]:
    """Why the stored run cannot continue as the current one."""
    if not is_same_or_upgraded_code(stored, current):
        return ["other code trained it"]
    names = (current.keys() & stored.keys()) - MUTABLE_ENTRIES - CODE_ENTRIES
    if "policy_checksums" in names:
        names.discard("policy")
    changed_names = [name for name in sorted(names) if stored[name] != current[name]]
    return [f"{name} was {stored[name]}, now {current[name]}" for name in changed_names]


def describe_upgrade(stored: Config, current: Config) -> str | None:
    """What changes when a run of another release continues, or None within one release."""
    if is_format_2_script(stored):
        return (
            "Migrating a run of release 0.5.0: its networks, optimiser states and settings carry over. From here on, "
            f"rewards are not clipped; {FORMAT_2_CHANGES[stored['algorithm']]}."
        )
    if get_release(stored) != get_release(current):
        return (
            f"Release {get_release(stored)} began this run, and {get_release(current)} continues it, so it may "
            "differ from an uninterrupted run. CHANGELOG.md lists the changes."
        )
    return None


def format_init_command(script: Path, directory: Path, args: Any, stored: Config, current: Config) -> str:
    """The command that starts a new run from the stored one, with the flags of `args`."""
    omitted = ["out", "resume", "init", "hidden", "depth"]
    if any(stored.get(name) != current.get(name) for name in ("fingerprint", "gamma")):
        omitted += [name for name in VALUE_FLAGS if stored.get(name) == current.get(name)]
    flags = {name: value for name, value in get_changed_flags(args).items() if name not in omitted}
    return shlex.join(["python", str(script), "--init", str(directory), *format_arguments(flags)])

"""Scores the verdict on simulated control loops, over pools of retuned PIs, frozen valves and trained policies.

Each loop and seed has its own log, which is loaded with the defaults. Finished pools in --out are reused.
Writes table.md and loop_verdicts.png into --out.
"""

import json
import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import tyro

from algorithms.ope.dynamics import fit_ensemble
from algorithms.ope.evaluator import Evaluator
from algorithms.ope.intervals import estimate_gain
from algorithms.ope.statistics import choose_discount
from algorithms.ope.training import FitSettings
from envs.files import open_atomic
from envs.rollout import ControllerFactory
from envs.runs import Row
from experiments.loops import Channel, FixedValvePolicy, Loop, PIPolicy, create_log, measure_true_gain
from experiments.pools import train_checkpoints
from experiments.verdicts import draw_estimates, format_count, format_rows

GAIN_FACTORS = (0.5, 1, 1.5, 2.5, 4)
TIME_FACTORS = (0.5, 1)
TRAINING_STEP_COUNT = 10_000
CLEAR_GAIN_SHARE = 0.5  # Of the gain of the pool's best PI.

LOOPS = {
    "second-order": Loop((Channel(1.4, 3, 18, 9),), (0.35,), 30),
    "long-delay": Loop((Channel(0.9, 28, 30),), (0.25,), 45, dither_std=2),
    "inverse-response": Loop((Channel(1.8, 1, 35), Channel(-0.6, 1, 5)), (0.3,), 40),
    "integrating": Loop((Channel(12, 6, 400),), (0.7,), 120, setpoint_range=3, load_std=4, sensor_std=0.25),
    "fast-load": Loop((Channel(0.7, 2, 8),), (0.3,), 15, load_std=4, load_time_constant=60),
    "curved-valve": Loop((Channel(0.6, 7, 14),), (0.5,), 22, valve_curvature=-0.01, error_exponent=2),
    "curved-outflow": Loop((Channel(1.5, 4, 45),), (0.7,), 45, outflow_curvature=0.08),
    "valve-cost": Loop((Channel(1.1, 9, 28, 4),), (1.0,), 35, 1.0, setpoint_range=0, load_std=9, valve_cost=0.3),
    "move-cost": Loop((Channel(1.0, 5, 22),), (0.6,), 28, dither_std=0.8, move_cost=0.4),
    "proportional": Loop((Channel(0.8, 1, 24),), (2.0,), math.inf, setpoint_range=2, valve_cost=0.15),
    "two-by-two": Loop(
        (
            Channel(1.0, 2, 12),
            Channel(0.5, 8, 25, measurement=0, valve=1),
            Channel(-0.4, 5, 18, measurement=1, valve=0),
            Channel(1.3, 6, 30, measurement=1, valve=1),
        ),
        (0.4, 0.4),
        30,
        load_std=4,
    ),
    "weak-dither": Loop((Channel(1.2, 6, 16),), (0.7,), 20, 0.3, setpoint_range=0, load_std=7, valve_cost=0.2),
    "no-dither": Loop((Channel(1.2, 8, 26),), (0.4,), 35, dither_std=0),
}


@dataclass(frozen=True)
class Args:
    loops: tuple[str, ...] = tuple(LOOPS)  # Which of these loops
    seeds: tuple[int, ...] = (0, 1, 2)  # Of the log, the trained policies and the models
    alphas: tuple[float, ...] = (1e-3, 1e-5)  # PVP-TD3 is trained with each
    row_count: int = 30_000  # In each log
    hidden: int = FitSettings.hidden  # Width of the dynamics models
    out: Path = Path("runs/loop-verdicts")  # Holds the results


def create_untrained_policies(loop: Loop) -> dict[str, ControllerFactory]:
    policies: dict[str, ControllerFactory] = {
        f"pi-{gain_factor}-{time_factor}": PIPolicy(loop, gain_factor, time_factor)
        for gain_factor, time_factor in product(GAIN_FACTORS, TIME_FACTORS)
    }
    policies["lowered-setpoint"] = PIPolicy(loop, setpoint_offset=-1)
    policies["frozen-at-handover"] = PIPolicy(loop, gain_factor=0)
    policies["frozen-at-50"] = FixedValvePolicy(50)
    policies["frozen-at-40"] = FixedValvePolicy(40)
    return policies


def evaluate_pool(args: Args, loop_name: str, seed: int) -> list[Row]:
    loop = LOOPS[loop_name]
    log_index = seed * len(LOOPS) + list(LOOPS).index(loop_name)
    dataset = create_log(loop, args.row_count, 2 * log_index)  # A log uses two seeds, and no two logs share one.
    gamma = choose_discount(dataset)
    policies = create_untrained_policies(loop)
    if args.alphas:
        policies.update(train_checkpoints(dataset, seed, args.alphas, [TRAINING_STEP_COUNT]))
    evaluator = Evaluator(dataset, gamma, fit_ensemble(dataset, gamma, seed, FitSettings(hidden=args.hidden)))
    rows = []
    for name, policy in policies.items():
        replay = evaluator.replay(policy)
        estimate = estimate_gain(evaluator, replay)
        rows.append(
            {
                "policy": name,
                "gain": estimate.gain,
                "gain_interval": [estimate.low, estimate.high],
                "verdict": estimate.verdict,
                "outside": replay.outside,
                "inconclusive_reason": evaluator.inconclusive_reason,
                "true_gain": measure_true_gain(loop, policy, gamma),
            }
        )
    return rows


def load_or_evaluate_pool(args: Args, name: str, seed: int) -> pd.DataFrame:
    path = args.out / f"{name}-{seed}.json"
    if not path.exists():
        rows = evaluate_pool(args, name, seed)
        with open_atomic(path) as file:
            file.write(json.dumps(rows, indent=1).encode())
    pool = pd.DataFrame(json.loads(path.read_bytes())).assign(dataset=name, seed=seed)
    is_retuned = pool["policy"].str.startswith("pi-")
    best_gain = pool["true_gain"][is_retuned].max()
    return pool.assign(is_clear_gain=is_retuned & (pool["true_gain"] > max(CLEAR_GAIN_SHARE * best_gain, 0)))


def score_results(name: str, results: pd.DataFrame) -> dict[str, str]:
    true_gain = results["true_gain"].to_numpy()
    verdict = results["verdict"].to_numpy()
    low, high = np.transpose(results["gain_interval"].tolist())
    return {
        "Loop": name,
        "False `better`": format_count(true_gain < 0, verdict == "better"),
        "False `worse`": format_count(true_gain > 0, verdict == "worse"),
        "Covered": format_count((low <= true_gain) & (true_gain <= high), np.isfinite(true_gain)),
        "Clear gains found": format_count(verdict == "better", results["is_clear_gain"].to_numpy()),
    }


def main(args: Args) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    results = pd.concat([load_or_evaluate_pool(args, name, seed) for name, seed in product(args.loops, args.seeds)])
    rows = [score_results(name, results[results["dataset"] == name]) for name in args.loops]
    table = format_rows([*rows, score_results("All", results)])
    (args.out / "table.md").write_text(table)
    draw_estimates(results, args.out / "loop_verdicts.png")
    print(table)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))

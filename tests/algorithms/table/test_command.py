"""`run-table`, mostly with a stub script in place of training."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import save_random_dataset
from scripts import read_rows

from algorithms.table import cloning, command, jobs, reports, scheduling
from algorithms.table.command import plan_jobs, run_table
from envs import datasets
from envs.datasets import memory
from experiments import race

# It takes the table's flags, and returns its grid's value times the step, plus the seed.
STUB_SCRIPT = """
import json, pathlib, sys, time
flags = dict(flag[2:].partition("=")[::2] for flag in sys.argv[1:])
with open("launches", "a") as file:
    file.write("launched\\n")
time.sleep(float(flags.get("sleep", 0)))
if "crash" in flags:
    sys.exit("the stub crashed")
directory = pathlib.Path(flags["out"])
directory.mkdir(parents=True, exist_ok=True)
interval = int(flags["eval-every"])
with open(directory / "metrics.jsonl", "w") as file:
    for step in range(interval, int(flags["steps"]) + 1, interval):
        for run, value in enumerate(json.loads(flags.get("values", "[1]"))):
            row = {"run": run, "alpha": None, flags.get("grid", "alpha"): value, "step": step, "diverged": False}
            print(json.dumps(row | {"score": None, "return": value * step + int(flags["seed"])}), file=file)
"""
TINY_TD3 = "td3 --hidden 16 --depth 1 --batch-size 16"


@pytest.fixture
def args(monkeypatch):
    Path("stub.py").write_text(STUB_SCRIPT)
    monkeypatch.setattr(scheduling, "find_gpus", list)
    dataset = f"{save_random_dataset()}@Pendulum-v1"
    return command.Args((dataset,), ("stub.py",), (0, 2), steps=20, eval_every=10, out=Path("table"))


def read_table_lines():
    return Path("table/table.md").read_text().splitlines()[2:]


def count_launches(args):
    Path("launches").write_text("")
    assert run_table(args)
    return len(Path("launches").read_text().split())


def describe_suite_set(name, data_score):
    description = {"env": "Pendulum-v1", "ref": [0, 2e5], "score": data_score}
    Path(f"suite/{name}.json").write_text(json.dumps(description))


def test_a_real_script_is_run_resumed_and_skipped(args):
    args = replace(args, algorithms=(TINY_TD3,), seeds=(0,), eval_every=20)
    assert run_table(args)
    args = replace(args, steps=40)
    assert run_table(args)
    (summary,) = Path("table").glob("*/*/*/summary.json")
    write_time = summary.stat().st_mtime_ns
    assert run_table(args)
    assert summary.stat().st_mtime_ns == write_time

    first_return, last_return = (row["return"] for row in read_rows(summary.parent))
    (line,) = read_table_lines()
    assert f"| {last_return:.1f} ± 0.0 |" in line
    assert line.endswith(f"| {(first_return + last_return) / 2:.1f} |")


def test_data_without_an_env_shows_each_settings_mean_q(args, monkeypatch):
    flags = ["--datasets", "data.npz", "--seeds", "0", "--steps", "20", "--eval-every", "20", "--out", "table"]
    monkeypatch.setattr("sys.argv", ["run-table", *flags, "--algorithms", f"{TINY_TD3} --gamma 0.5 0.9"])
    command.main()
    (directory,) = Path("table").glob("*/*/seed-0")
    for line, row in zip(read_table_lines()[:2], read_rows(directory), strict=True):
        name, setting, _, final_value, *_ = line.split(" | ")
        assert name == "| data (mean Q)"
        assert setting.endswith(f"(gamma {row['gamma']})")
        assert final_value == f"{row['q']:.1f} ± 0.0"
    assert Path("table/figure3.png").exists()


def test_other_flags_data_or_code_never_get_stale_results(args):
    assert count_launches(args) == 2
    assert count_launches(args) == 0
    assert count_launches(replace(args, eval_every=5)) == 2
    save_random_dataset(seed=1)
    assert count_launches(args) == 2
    Path("stub.py").write_text(STUB_SCRIPT + "pass")
    assert count_launches(args) == 2


@pytest.mark.parametrize(
    ("algorithm", "message"), [("stub.py --steps 5", "sets --steps itself"), ("td4", "td4 is neither a script")]
)
def test_an_unusable_algorithm_is_refused_before_any_run(args, algorithm, message):
    with pytest.raises(ValueError, match=message):
        run_table(replace(args, algorithms=("stub.py", algorithm)))
    assert not Path("launches").exists()


def test_a_failed_run_is_reported_and_the_others_finish(args, capsys):
    assert not run_table(replace(args, algorithms=("stub.py --crash", "stub.py")))
    assert "seed 2: exit status 1: the stub crashed" in capsys.readouterr().out
    assert [line.split(" | ")[2] for line in read_table_lines()] == ["0 |", "2"]


@pytest.mark.parametrize("flag", ["alpha", "bonus"])
def test_each_value_of_a_grid_flag_has_its_row_and_names_stay_text(args, flag):
    Path("data.npz").rename("a|b $^$ <i>.npz")
    algorithm = f"stub.py --grid={flag} --values=[1,3]"
    assert run_table(replace(args, datasets=("a|b $^$ <i>.npz@Pendulum-v1",), algorithms=(algorithm,)))
    name = r"| a\|b \$^\$ \<i\>"
    script = rf"stub.py --grid={flag} --values=\[1,3\]"
    assert [line.split(" | ")[:4] for line in read_table_lines()] == [
        [name, f"{script} ({flag} 1)", "2", "21.0 ± 1.0"],
        [name, f"{script} ({flag} 3)", "2", "61.0 ± 1.0"],
    ]


def test_a_suite_is_scored_beside_its_data_and_cloning(args):
    Path("suite").mkdir()
    Path("data.npz").rename("suite/big.npz")
    describe_suite_set("big", data_score=15)
    Path(save_random_dataset()).rename("suite/logs.npz")
    Path("suite/small-10k.toml").write_text('file = "logs.npz"')
    describe_suite_set("small-10k", data_score=50)
    args = command.Args((), ("stub.py --values=[0.5]",), (0,), Path("suite"), quick=True, out=Path("table"))
    assert run_table(args, baselines={"cloning": Path("stub.py")})
    assert read_table_lines() == [
        "| big | 15.0 | 20.0 | 10.0 |",
        "| small-10k | 50.0 | 5.0 | 2.5 |",
        "| Mean | 32.5 | 12.5 | 6.2 |",
        "| Sets over 5 below the data |  | 1 | 1 |",
        "| Sets over 5 below cloning |  | 0 | 1 |",
    ]


def test_the_worst_fall_is_relative_to_the_best_score_so_far():
    assert reports.compute_worst_fall(np.arange(5), np.array([50, 1, 40, 60, 57]), after_step=1) == pytest.approx(0.2)


def test_cloning_finds_the_mean_action():
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, 20_000)
    columns = {"obs": obs, "action": obs / 2 + rng.choice([-0.3, 0.3], 20_000), "reward": obs, "terminal": obs > 0}
    policy = cloning.train_clone(datasets.load(columns), steps=1000, seed=0)
    np.testing.assert_allclose(policy([[-0.5], [0.5]]), [[-0.25], [0.25]], atol=0.04)


def test_the_cloning_baseline_runs_as_a_job(args):
    job, _ = plan_jobs(replace(args, algorithms=("cloning",)))
    job.run()
    (row,) = job.read_rows()
    assert row["step"] == 20
    assert -2000 < row["return"] < 0


def test_the_race_stops_at_the_first_evaluation_that_reaches_the_target(args):
    job, _ = plan_jobs(replace(args, steps=30))
    assert race.run_until_return(job, target_return=31) is None
    assert race.run_until_return(job, target_return=15).step == 20


def test_workers_fit_the_cores_the_gpus_and_the_memory(args, monkeypatch):
    many_jobs = plan_jobs(replace(args, seeds=tuple(range(64))))
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 3.5e9)
    assert scheduling.count_workers(many_jobs, gpu_count=1) == 1
    assert scheduling.count_workers(many_jobs, gpu_count=8) == 3
    cores = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(cores)])
        assert scheduling.count_workers(many_jobs, gpu_count=0) == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_no_gpus_are_found_where_jax_is_kept_to_the_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert scheduling.find_gpus() == []


def test_a_slurm_job_survives_sigterm_and_fails_if_its_run_does(args):
    job, _ = plan_jobs(replace(args, algorithms=("stub.py --sleep=0.5",)))
    Path("job.pickle").write_bytes(pickle.dumps(job))  # As submitit passes it.
    code = "import pickle; pickle.load(open('job.pickle', 'rb'))()"
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True) as process:
        while process.poll() is None and not Path("launches").exists():
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 0
    assert job.is_finished()
    with pytest.raises(ChildProcessError):
        plan_jobs(replace(args, algorithms=("stub.py --crash",)))[0].run()


def test_slurm_gets_the_unfinished_jobs_and_requeues_them(monkeypatch):
    """Against a stub sbatch that only records its script."""
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text('#!/bin/sh\ncp "$1" submitted.sh; echo "Submitted batch job 7"\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=":")
    monkeypatch.setattr("submitit.Job.wait", lambda job: None)
    args = command.Args(("toy-maze",), ("pvp-td3",), (0, 1), slurm="gpu", slurm_gpus=1)
    assert not run_table(args)
    script = Path("submitted.sh").read_text()
    assert all(option in script for option in ("--partition=gpu", "--array=0-1", "--gpus-per-node=1"))
    job, _ = plan_jobs(args)
    assert job.command[1] == str(jobs.ALGORITHM_DIRECTORY / "pvp_td3.py")
    assert job.checkpoint().function is job

"""Runs jobs on this machine, within its cores, GPUs and memory, or on Slurm."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import joblib
import psutil

from algorithms.table.jobs import Job
from envs.datasets import memory

PROCESS_BYTES = 10**9  # What a run needs besides its data.
SLURM_CORE_COUNT = 2  # A run gains little from more.
SLURM_MAX_REQUEUES = 100  # Enough for any run that makes progress.


def find_gpus() -> list[str]:
    """Their CUDA names. JAX is asked in another process, since it keeps the GPUs that it finds open."""
    code = "import jax; print(sum(device.platform == 'gpu' for device in jax.local_devices()))"
    gpu_count = int(subprocess.check_output([sys.executable, "-c", code]))
    all_gpus = ",".join(map(str, range(gpu_count)))
    return os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")[:gpu_count]


def count_workers(jobs: list[Job], gpu_count: int) -> int:
    """One for each GPU, or for each core that affinity and cgroups allow, as far as memory goes."""
    job_bytes = PROCESS_BYTES + memory.MEMORY_FACTOR * max(job.task.byte_count for job in jobs)
    limits = (gpu_count or joblib.cpu_count(), memory.get_memory_limit() // job_bytes, len(jobs))
    return max(1, min(limits))


def run_locally(jobs: list[Job], worker_count: int | None) -> None:
    gpus = find_gpus()
    slot_count = worker_count or count_workers(jobs, len(gpus))
    cores = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else []  # macOS has none.
    free_slots = SimpleQueue[int]()
    for slot in range(slot_count):
        free_slots.put(slot)

    def run_job(job: Job) -> None:
        slot = free_slots.get()
        gpu = gpus[slot % len(gpus)] if gpus else None
        try:
            job.run(cores[slot::slot_count], gpu)  # A run is faster on cores of its own.
            outcome = "done"
        except ChildProcessError as error:
            outcome = str(error)
        finally:
            free_slots.put(slot)
        print(f"{job.algorithm}, {job.task.name}, seed {job.seed}: {outcome}", flush=True)

    with ThreadPoolExecutor(slot_count) as pool:
        list(pool.map(run_job, jobs))


def run_on_slurm(jobs: list[Job], log_directory: Path, partition: str, timeout_minutes: int, gpu_count: int) -> None:
    """Submits one job array, and waits for it."""
    try:
        import submitit
    except ImportError as error:
        raise ValueError("--slurm needs submitit: pip install submitit") from error

    try:
        executor = submitit.AutoExecutor(log_directory, cluster="slurm", slurm_max_num_timeout=SLURM_MAX_REQUEUES)
        executor.update_parameters(
            slurm_partition=partition, timeout_min=timeout_minutes, cpus_per_task=SLURM_CORE_COUNT
        )
        if gpu_count:
            executor.update_parameters(gpus_per_node=gpu_count)
        submissions = executor.submit_array(jobs)
    except RuntimeError as error:  # There is no Slurm here, or it refused the jobs.
        raise ValueError(f"--slurm {partition}: {error}") from error
    for submission in submissions:
        submission.wait()

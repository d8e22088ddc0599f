"""Runs each job in its own process, so that jobs compile in parallel and a GPU fault in one affects no other.

A job is a generator. It runs in parallel with the others up to its first `yield`. If that yields None, the job then
gets the machine to itself, and yields its result.
"""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

Steps = Iterator[dict[str, Any] | None]
Job = Callable[[], Steps]
SECONDS_ALONE = 4  # reserved for each job's timing, so that one slow compilation does not use up the others' time


def run_jobs(jobs: dict[str, Job], at_once: int, seconds: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each job's name and result. The result has the key `failed` or `skipped` if the job did not finish."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")  # or every job starts a compiler for every core
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "triton"])
    deadline, names = time.monotonic() + seconds, list(jobs)
    for first in range(0, len(names), at_once):
        running = {}
        try:
            for name in names[first : first + at_once]:
                ours, theirs = context.Pipe()
                process = context.Process(target=_work, args=(jobs[name], theirs))
                process.start()
                theirs.close()
                running[name] = process, ours
            ready_by = deadline - SECONDS_ALONE * len(running)
            early = {name: _receive(*running[name], ready_by) for name in running}
            for name, (process, pipe) in running.items():
                if early[name] is None:
                    pipe.send("go")
                yield name, early[name] or _receive(process, pipe, deadline)
        finally:
            for process, _ in running.values():
                process.kill()


def _receive(process: Any, pipe: Connection, deadline: float) -> Any:
    """Return None if the job is ready to run alone. Otherwise, end its process and return its result."""
    try:
        message = pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else {"failed": "out of time"}
    except EOFError:
        message = {"failed": "its process died"}
    if message is not None:
        process.kill()
        process.join()
    return message


def _work(job: Job, pipe: Connection) -> None:
    """Run `job` in a worker process, and send its result or its error through `pipe`."""
    try:
        steps = job()
        message = next(steps)
        if message is None:
            torch.cuda.empty_cache()
            pipe.send(None)
            pipe.recv()
            message = next(steps)
    except ModuleNotFoundError as error:
        message = {"skipped": f"{error.name} is not installed"}
    except Exception as error:
        traceback.print_exc()
        message = {"failed": f"{type(error).__name__}: {error}"[:500]}
    pipe.send(message)

"""Run each case in a process of its own: they get ready side by side, then are measured one at a time.

A GPU fault or a hang then costs one case, and not the run.
"""

import multiprocessing
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.case import Case, describe_failure

MOST_AT_ONCE = 10  # each process holds a CUDA context and a few copies of its model


def run_cases(cases: list[tuple[str, int, Namespace]]) -> Iterator[dict[str, Any]]:
    cores = len(os.sched_getaffinity(0))
    at_once = min(cores, MOST_AT_ONCE)
    for first in range(0, len(cases), at_once):
        wave = cases[first : first + at_once]
        print("Preparing " + ", ".join(f"{name} at {batch}" for name, batch, _ in wave), flush=True)
        with tempfile.TemporaryDirectory() as root:
            threads = max(cores // len(wave), min(cores, 2))
            workers = [CaseProcess(*case, Path(root), threads) for case in wave]
            try:
                failures = [worker.receive() for worker in workers]
                for worker, failure in zip(workers, failures, strict=True):
                    yield {"model": worker.name, "batch": worker.batch, "rows": []} | (failure or worker.measure())
                    worker.stop()
            finally:
                for worker in workers:
                    worker.stop()


class CaseProcess:
    def __init__(self, name: str, batch: int, options: Namespace, root: Path, threads: int) -> None:
        self.name, self.batch, self.timeout = name, batch, options.timeout
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        folder = Path(tempfile.mkdtemp(dir=root))
        self.process = spawn.Process(target=_serve, args=(theirs, name, batch, options, folder, threads))
        self.process.start()
        theirs.close()

    def receive(self) -> dict[str, Any]:
        try:
            if self.pipe.poll(self.timeout):
                return self.pipe.recv()
            self.process.kill()
            return {"status": "failed", "reason": f"no answer in {self.timeout} s (see --timeout)"}
        except (EOFError, ConnectionError):
            self.process.join()
            return {"status": "failed", "reason": f"its process ended with code {self.process.exitcode}"}

    def measure(self) -> dict[str, Any]:
        if self.process.is_alive():
            self.pipe.send("measure")
        return self.receive()

    def stop(self) -> None:
        self.pipe.close()
        self.process.join(5)
        self.process.kill()


def _serve(pipe: Connection, name: str, batch: int, options: Namespace, folder: Path, threads: int) -> None:
    """Sends an empty dict once ready and, when asked, the results. A failure takes the place of either."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    try:
        start = time.perf_counter()
        case = Case(name, batch, options, folder)
        prepare_s = time.perf_counter() - start
        pipe.send({})
        pipe.recv()
        start = time.perf_counter()
        pipe.send(case.measure() | {"prepare_s": prepare_s, "measure_s": time.perf_counter() - start})
    except (EOFError, BrokenPipeError):
        pass  # the run was interrupted
    except Exception as error:
        pipe.send(describe_failure(error))

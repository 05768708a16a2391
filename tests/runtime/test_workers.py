import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tensorkiln.runtime import workers
from tensorkiln.runtime.workers import Pool, Worker, WorkerDied


def test_worker_is_reused_and_has_its_own_environment(monkeypatch):
    monkeypatch.setenv("UNWANTED", "1")
    with Worker({"WANTED": "yes", "UNWANTED": None}) as worker:
        assert worker.call("os:getpid") == worker.call("os:getpid") != os.getpid()
        assert worker.call("os:getenv", "WANTED") == "yes"
        assert worker.call("os:getenv", "UNWANTED") is None
        assert worker.call("builtins:bytes", 5_000_000) == bytes(5_000_000)


def test_printing_harms_neither_the_answer_nor_stdout(capfd):
    with Worker() as worker:
        assert worker.call("os:write", 1, b"noise") == 5
    assert capfd.readouterr() == ("", "noise")


def test_exceptions_come_back_and_a_dead_worker_is_replaced():
    with Worker() as worker:
        with pytest.raises(ZeroDivisionError) as caught:
            worker.call("operator:truediv", 1, 0)
        assert "Traceback" in str(caught.value.__cause__)
        with pytest.raises(WorkerDied, match="status 3 while it ran os:_exit"):
            worker.call("os:_exit", 3)
        assert worker.call("operator:add", 1, 2) == 3


def test_pool_grows_only_when_needed():
    pool = Pool(size=2)
    assert len({pool.call("os:getpid") for _ in range(4)}) == 1
    assert dict(pool.map_unordered("operator:mul", [(n, n) for n in range(9)])) == {n: n * n for n in range(9)}
    with pytest.raises(ZeroDivisionError):
        list(pool.map_unordered("operator:truediv", [(1, 1), (1, 0)]))
    pool.close()


def test_busy_worker_ends_with_its_parent(tmp_path):
    script = f"""
import os, sys, threading
sys.path.insert(0, {str(Path(workers.__file__).parents[2])!r})
from tensorkiln.runtime.workers import Worker
worker = Worker()
worker.call("os:getpid")
threading.Timer(0.1, os._exit, [0]).start()
worker.call("time:sleep", 60)
"""
    start = time.monotonic()
    # The worker shares the captured stderr, so this returns only when it has ended too.
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True, timeout=50)
    assert time.monotonic() - start < 50

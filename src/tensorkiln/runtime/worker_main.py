"""The program that a `Worker` runs."""

from __future__ import annotations

import importlib
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection


def _exit_with_parent() -> None:
    # Nothing is ever written to stdin, so this returns when the parent is gone, even in the middle of a call.
    os.read(0, 1)
    os._exit(0)


def _portable(error: Exception) -> Exception:
    """`error`, or a stand-in where it would not survive pickling, or would make the parent import Triton."""
    stand_in = RuntimeError(f"{type(error).__name__}: {error}")
    if type(error).__module__.partition(".")[0] == "triton":
        return stand_in
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return stand_in
    return error


def _answer(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        module, _, name = function.partition(":")
        result = getattr(importlib.import_module(module), name)(*arguments)
        return pickle.dumps((result, None, ""), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return pickle.dumps((None, _portable(error), traceback.format_exc()))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    try:
        while True:
            connection.send_bytes(_answer(connection.recv_bytes()))
    except (EOFError, OSError):
        os._exit(0)


if __name__ == "__main__":
    main()

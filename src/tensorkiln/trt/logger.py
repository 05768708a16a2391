"""Loggers, and the way from TensorKiln's log and errors to them."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

import tensorkiln as tk
from tensorkiln.trt import enums
from tensorkiln.trt.base import Scoped
from tensorkiln.trt.enums import Choice


class ILogger(Scoped):
    Severity = enums.Severity
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = enums.Severity

    def log(self, severity: Choice, msg: str) -> None:
        raise NotImplementedError


class Logger(ILogger):
    def __init__(self, min_severity: Choice = ILogger.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: Choice, msg: str) -> None:
        if int(severity) <= int(self.min_severity):
            letter = "FEWIV"[severity]
            stream = sys.stdout if letter in "IV" else sys.stderr
            print(f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] [TensorKiln] [{letter}] {msg}", file=stream)


class _Forwarder(logging.Handler):
    def __init__(self, logger: ILogger) -> None:
        super().__init__()
        self._logger, self._thread = logger, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            by_tens = (ILogger.VERBOSE, ILogger.VERBOSE, ILogger.INFO, ILogger.WARNING, ILogger.ERROR)
            self._logger.log(by_tens[min(record.levelno // 10, 4)], record.getMessage())


@contextlib.contextmanager
def reporting_to(logger: ILogger) -> Iterator[None]:
    """Send this thread's log to `logger`. An error is logged too, and ends the block, as TensorRT then gives None."""
    ours, forwarder = logging.getLogger("tensorkiln"), _Forwarder(logger)
    ours.addHandler(forwarder)
    try:
        yield
    except tk.Error as error:
        logger.log(ILogger.ERROR, str(error))
    finally:
        ours.removeHandler(forwarder)

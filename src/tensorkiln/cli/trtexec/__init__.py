"""`tensorkiln exec`: trtexec's flags and summary."""

from __future__ import annotations

import shlex
from argparse import Namespace

import typer

import tensorkiln as tk
from tensorkiln.cli.trtexec import report
from tensorkiln.cli.trtexec.building import open_engine
from tensorkiln.cli.trtexec.flags import parse_flags
from tensorkiln.cli.trtexec.inputs import make_inputs
from tensorkiln.cli.trtexec.timing import time_queries

# The flags have trtexec's grammar, so they reach the command as they were typed.
SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def trtexec(context: typer.Context) -> None:
    """Build and time an engine, with trtexec's flags."""
    title = f"TensorRT.trtexec [TensorKiln v{tk.__version__}] # {shlex.join(['tensorkiln', 'exec', *context.args])}"
    print(f"&&&& RUNNING {title}", flush=True)
    try:
        flags = parse_flags(context.args)
        report.start_log(flags.verbose)
        _run(flags)
    except Exception as error:
        report.say(str(error), "E")
        print(f"&&&& FAILED {title}")
        if isinstance(error, tk.Error):
            raise typer.Exit(1) from None
        raise
    print(f"&&&& PASSED {title}")


def _run(flags: Namespace) -> None:
    for flag in flags.without_effect:
        report.say(f"--{flag} has no effect in TensorKiln.")
    with open_engine(flags) as engine:
        report.say(f"The engine runs on {engine.device}, in {engine.precision}.")
        if flags.saveEngine:
            engine.save(flags.saveEngine)
        report.layers(engine, flags)
        if flags.skipInference:
            return
        inputs = make_inputs(engine, flags)
        report.outputs(engine.run(inputs), flags)
        report.performance(time_queries(engine, inputs, flags), flags)
        if flags.dumpProfile or flags.exportProfile:
            report.profile(engine.time_kernels(inputs, report.PROFILE_RUNS), flags)

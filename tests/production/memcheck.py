"""Runs every kind of kernel under compute-sanitizer's memcheck: `python -m tests.production.memcheck`.

Engines are built first, outside the sanitizer, with tactics picked at random. Each then runs as usual, and again
with every tensor in an allocation of its own, since the sanitizer can't see the bounds inside an arena.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tensorkiln as tk
from tensorkiln.plan.program import Launch, Pointer, walk
from tensorkiln.plan.schedule import follow, schedule
from tensorkiln.plan.sizes import highest


def run_apart(plan, inputs):
    """The bytes of each output, for inputs of the largest shapes."""
    from tensorkiln.runtime.cuda.gpu import open_gpu
    from tensorkiln.runtime.cuda.kernels import LoadedKernel
    from tensorkiln.runtime.cuda.memory import DeviceMemory
    from tensorkiln.runtime.cuda.replay import Replay

    program = plan.programs[0]
    sizes = {str(size): highest(size) for spec in program.inputs for size in spec.shape}
    contents = {"weight": plan.weights, "input": inputs}
    needs = Counter()
    for launch in (step for step in walk(program.steps) if isinstance(step, Launch)):
        for buffer in (each.buffer for each in launch.arguments if isinstance(each, Pointer)):
            needs |= {(buffer.space, buffer.number): max(highest(buffer.nbytes), 1)}
    needs |= {("input", number): array.nbytes for number, array in enumerate(inputs)}
    with open_gpu(0) as gpu:
        memory = {key: DeviceMemory(gpu, nbytes) for key, nbytes in needs.items()}
        for (space, number), block in memory.items():
            block.fill(0)
            if space in contents:
                block.upload(contents[space][number].reshape(-1).view(np.uint8)[: block.nbytes])

        def locate(buffer):
            return None, memory[buffer.space, buffer.number].address

        def read(buffer):
            return int(memory[buffer.space, buffer.number].download(8).view(np.int64)[0])

        kernels = [LoadedKernel(gpu, kernel) for kernel in plan.kernels]
        for run in follow(schedule(program.steps), sizes, read):
            replay = Replay(run, kernels, locate)
            replay.resize(sizes)
            replay.launch([], stream=0, directly=True)
            gpu.synchronize()
        return {number: block.download() for (space, number), block in memory.items() if space == "output"}


def inputs_at(engine, corner):
    if engine.images:
        return dict.fromkeys(engine.images, np.zeros((41, 57, 3) if corner == "max" else (3, 5, 3), np.uint8))
    inputs = engine.sample_inputs({each.name: getattr(each.ranges[0], corner) for each in engine.inputs})
    return {name: x + 5 if x.dtype.kind == "i" else x for name, x in inputs.items()}  # counts and indices


def run_all(folder):
    from tensorkiln.runtime.cuda import elastic

    elastic.LEAST_LAUNCHES = 1  # so that the least shapes run with spare programs
    names = Counter()
    for path in sorted(folder.glob("*.engine")):
        print(path.stem, end=" ", flush=True)
        with tk.load(path) as engine:
            engine.run(inputs_at(engine, "min"))
            engine.run(largest := inputs_at(engine, "max"))
            if not engine.images:
                run_apart(engine.plan, list(largest.values()))
            names.update(kernel.name for kernel in engine.plan.kernels)
    print(f"\nRan {names.total()} kernels: {dict(names)}")


def build_all(folder, arch, seeds):
    from tests.production.templates import CASES, build_with_random_tactics

    def build(name, seed):
        try:
            build_with_random_tactics(name, seed, arch).save(folder / f"{name}-{seed}.engine")
        except tk.Error as error:
            print(f"{name}-{seed} was not built: {error}", flush=True)
            return False
        return True

    logging.disable(logging.WARNING)
    with ThreadPoolExecutor(16) as threads:
        return all([*threads.map(build, *zip(*((name, seed) for seed in seeds for name in CASES), strict=True))])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.production.memcheck", description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3], help="each picks other tactics")
    parser.add_argument("--tool", default="memcheck", help="or racecheck, or synccheck")
    parser.add_argument("--run", type=Path, help="only run the engines in this folder")
    options = parser.parse_args()
    if options.run:
        return run_all(options.run)
    from tensorkiln.runtime.devices import gpu_target

    with tempfile.TemporaryDirectory() as folder:
        all_built = build_all(Path(folder), f"sm_{gpu_target(0).arch}", options.seeds)
        sanitizer = ["compute-sanitizer", "--tool", options.tool, "--error-exitcode", "1", "--print-limit", "10"]
        # The runtime reads some of the driver's answers from error codes, which are no faults.
        sanitizer += ["--report-api-errors", "no", "--show-backtrace", "no"]
        sanitizer += ["--padding", "1024", "--destroy-on-device-error", "kernel"] * (options.tool == "memcheck")
        code = subprocess.call([*sanitizer, sys.executable, "-m", __spec__.name, "--run", folder])
    return code or int(not all_built)


if __name__ == "__main__":
    sys.exit(main())

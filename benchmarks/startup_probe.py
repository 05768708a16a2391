"""One timed step of `benchmarks.startup`, in a new process that has imported nothing heavy. Prints JSON."""

import ctypes
import json
import sys
import time
from pathlib import Path
from typing import Any

HEAVY_MODULES = ("triton", "onnx", "onnxruntime", "torch")


def start_cuda() -> None:
    """Start the driver and the first GPU's primary context, which any CUDA program pays for."""
    driver = ctypes.CDLL("libcuda.so.1")
    status = driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    if status:
        sys.exit(f"CUDA did not start: error {status}")


def build(folder: Path, device: str, precision: str) -> dict[str, Any]:
    start = time.perf_counter()
    import tensorkiln as tk

    engine = tk.build(
        folder / "model.onnx", precision=precision, device=device, cache_dir=None, timing_cache=folder / "timings.json"
    )
    seconds = time.perf_counter() - start
    engine.save(folder / "model.engine")
    return {"seconds": seconds, "kernels": len(engine.inspect()["kernels"])}


def load(folder: Path, device: str) -> dict[str, Any]:
    launched = time.perf_counter()
    if device == "cuda":
        start_cuda()
    start = time.perf_counter()
    import numpy as np

    import tensorkiln as tk

    engine = tk.load(folder / "model.engine")
    loaded = time.perf_counter()
    outputs = engine.run(dict(np.load(folder / "inputs.npz")))
    answered = time.perf_counter()
    np.savez(folder / "outputs.npz", **outputs)
    return {
        "seconds": answered - start,
        "import_and_load_s": loaded - start,
        "first_answer_s": answered - loaded,
        "cuda_start_s_left_out": start - launched,
        "heavy_imports": [name for name in HEAVY_MODULES if name in sys.modules],
    }


if __name__ == "__main__":
    step, folder, *arguments = sys.argv[1:]
    print(json.dumps({"build": build, "load": load}[step](Path(folder), *arguments)))

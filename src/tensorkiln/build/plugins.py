"""What kernel plugins add to the cache key."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import xxhash

from tensorkiln.build.profiles import resolve_profiles
from tensorkiln.build.request import Request, match_nodes
from tensorkiln.network.graphs import all_nodes
from tensorkiln.network.plugins.expansion import kernel_nodes
from tensorkiln.network.plugins.nodes import PLUGIN


def kernel_fingerprint(model: ir.Model, request: Request) -> str:
    """A hash of the source and the launches that the plugins give for this build.

    Hashing their Python text would miss the helpers, files and variables that they read.
    """
    languages = {node.meta[PLUGIN].kernel for node in kernel_nodes(model)}
    if not languages or request.target is None:
        return ""
    from tensorkiln.compiler.importer import import_model
    from tensorkiln.compiler.options import Options
    from tensorkiln.compiler.plugins.operators import kernel_operators

    digest = xxhash.xxh3_128()

    def record(*facts: object) -> None:
        for fact in facts:
            if isinstance(fact, np.ndarray):
                digest.update(fact.tobytes())
                fact = (fact.dtype, fact.shape)
            digest.update(ascii(fact).encode())

    pins = match_nodes(request.layer_precisions, [node.name or "" for node in all_nodes(model)])
    operators = kernel_operators(model, Options(request.target, request.precision, pins), record)
    for inputs in resolve_profiles(model, request.profiles):
        import_model(model, inputs, operators)
    if "cuda" in languages:
        from tensorkiln.compiler.plugins import nvrtc

        record(nvrtc.version())
    return digest.hexdigest()

"""The passes, in order."""

from __future__ import annotations

import logging

from tensorkiln.compiler.graph.tensor import Graph, scope
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes import (
    activations,
    attention,
    eight_bits,
    folding,
    gates,
    norms,
    products,
    reductions,
    siblings,
    simplify,
)

log = logging.getLogger(__name__)

PASSES = (
    simplify.simplify,  # first, so that the others see one spelling
    eight_bits.recognise_levels,
    folding.fold_scales,
    eight_bits.multiply_levels,
    folding.merge_summed_convs,  # once the scales are in the weights, only biases stand between the convs and their sum
    gates.gate_weights,
    activations.quicken_activations,
    attention.fuse_attention,  # takes the scales off queries and keys, which makes their products alike
    siblings.merge_siblings,
    reductions.unflatten_rows,
    reductions.split_long_reductions,
    simplify.relax_divisions,
    folding.read_parts_in_place,
    eight_bits.load_scales,
    products.lower_products,  # late, since it hides convs behind views
    norms.fold_norms,
    simplify.share_repeats,  # such as the copies that two convs want of one input
)


def optimize(graph: Graph, options: Options) -> Graph:
    with scope(effects=[]):
        for run in PASSES:
            graph = run(graph, options)
            if log.isEnabledFor(logging.DEBUG - 1):
                log.log(logging.DEBUG - 1, "After %s:\n%s", run.__name__, "\n".join(map(repr, graph.tensors())))
    return graph

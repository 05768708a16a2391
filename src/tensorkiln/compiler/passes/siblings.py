"""[f(w·x + b), f(v·x + c)] = f([w v]·x + [b c]): products that share an input become one kernel, such as Q, K and V."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import ops
from tensorkiln.compiler.graph.primitives import Concat, Conv, Elementwise, MatMul
from tensorkiln.compiler.graph.tensor import Graph, Tensor, origins_of, scope
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes.folding import Linear, as_linear
from tensorkiln.compiler.passes.patterns import VECTOR
from tensorkiln.plan import sizes

Users = Mapping[Tensor, Sequence[Tensor | None]]


@dataclass(frozen=True)
class _Sibling:
    linear: Linear
    steps: list[Tensor]  # the product with its bias, then all that is computed from it and constants alone

    @property
    def channels(self) -> int:
        return sizes.highest(self.linear.product.shape[self.linear.channel_axis])


def merge_siblings(graph: Graph, options: Options) -> Graph:
    users, precisions = graph.users(), precision.product_precisions(graph, options)
    families: dict[Hashable, list[_Sibling]] = defaultdict(list)
    for product, mode in precisions.items():
        # Weights that don't fit the precision might seem to, beside others.
        if mode in (precision.precision_of(product, options), *precision.EIGHT_BITS.values()) and (
            sibling := _sibling(product, users)
        ):
            families[_likeness(sibling, options)].append(sibling)
    family_of = {sibling.steps[-1]: family for family in families.values() if len(family) > 1 for sibling in family}
    new: dict[Tensor, Tensor] = {}
    parts: dict[Tensor, Tensor] = {}

    def rule(tensor: Tensor, original: Tensor) -> Tensor:
        if original in family_of and original not in parts:
            parts.update(_merged(family_of[original], new))
        return new.setdefault(original, parts.get(original, tensor))

    return graph.rewritten(rule) if family_of else graph


def _sibling(product: Tensor, users: Users) -> _Sibling | None:
    linear, weights = as_linear(product), product.inputs[-1]
    is_plain = product.op.groups == 1 if isinstance(product.op, Conv) else sizes.product(weights.shape[:-2]) == 1
    if linear is None or not is_plain:
        return None
    steps = [product]
    match users[product]:
        case [Tensor(op=Elementwise()) as total] if biased := as_linear(total):
            linear, steps = biased, [total]
    for step in steps:  # which grows
        for user in users[step]:
            is_step = user and isinstance(user.op, Elementwise) and user not in steps
            if user and is_step and all(x in steps or linear.is_per_channel(x) for x in user.inputs):
                steps.append(user)
    sibling = _Sibling(linear, sorted(steps, key=lambda step: step.serial))
    *inner, last = sibling.steps
    # These readers would take the result straight from the product's kernel, but not from a merged one.
    is_fused = any(user is None or isinstance(user.op, Elementwise | Concat) for user in users[last])
    is_private = all(user in steps for step in inner for user in users[step])
    is_aligned = sibling.channels % VECTOR == 0  # each sibling's channels have to start on 16 bytes
    return sibling if is_private and not is_fused and is_aligned else None


def _likeness(sibling: _Sibling, options: Options) -> Hashable:
    """Equal for those that differ only in the numbers for their channels."""
    product, steps = sibling.linear.product, sibling.steps
    geometry = (product.inputs[-1].shape[2:], product.shape[2:]) if isinstance(product.op, Conv) else ()
    program = tuple(
        (step.op, step.dtype, tuple(steps.index(x) if x in steps else None for x in step.inputs)) for step in steps[1:]
    )
    modes = frozenset(precision.precision_of(step, options) for step in (product, *steps))
    return product.op, product.inputs[:-1], geometry, program, modes


def _merged(family: list[_Sibling], new: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """What stands for each sibling's last step."""
    product, axis = family[0].linear.product, family[0].linear.channel_axis
    counts = [sibling.channels for sibling in family]
    shape = (*product.shape[:axis], sum(counts), *product.shape[axis + 1 :])

    def per_channel(constants: Sequence[Tensor]) -> Tensor:
        if all(x.size == 1 for x in constants) and len({ops.uniform_value(x) for x in constants}) == 1:
            return ops.constant(constants[0].value, constants[0].dtype)
        spread = ([count if own == axis else 1 for own in range(product.rank)] for count in counts)
        values = (np.broadcast_to(np.asarray(x.value), own) for x, own in zip(constants, spread, strict=True))
        return ops.concat([ops.constant(value, constants[0].dtype) for value in values], axis)

    products = [sibling.linear.product for sibling in family]
    with scope(origins=origins_of([*products, *(sibling.steps[0] for sibling in family)])):
        weights = ops.concat([x.inputs[-1] for x in products], axis if isinstance(product.op, MatMul) else 0)
        whole = Tensor(product.op, (*(new[x] for x in product.inputs[:-1]), weights), shape, product.dtype)
        if any(sibling.linear.bias for sibling in family):
            whole += per_channel([sibling.linear.bias or ops.constant(0, product.dtype) for sibling in family])
    merged = {family[0].steps[0]: whole}
    for steps in zip(*(sibling.steps[1:] for sibling in family), strict=True):
        operands = zip(*(step.inputs for step in steps), strict=True)
        inputs = tuple(merged.get(each[0]) or per_channel(each) for each in operands)
        merged[steps[0]] = whole = Tensor(steps[0].op, inputs, shape, steps[0].dtype, origins_of(steps))
    with scope(origins=()):
        return {
            sibling.steps[-1]: ops.narrow(whole, axis, sum(counts[:place]), counts[place])
            for place, sibling in enumerate(family)
        }

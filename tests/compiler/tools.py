"""Builds with chosen tactics, and reads what was generated."""

from dataclasses import replace

import numpy as np

import tensorkiln as tk
from tensorkiln.compiler import merging
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.pointwise import Pointwise
from tensorkiln.compiler.kernels.reduction import Reduction
from tensorkiln.compiler.kernels.stacked_conv import StackedConv
from tensorkiln.compiler.kernels.team_product import TeamProduct
from tensorkiln.compiler.tuning.tuner import Tuner, as_kernel
from tensorkiln.plan.targets import arch_target
from tensorkiln.runtime.workers import shared_pool
from tests.support import make_model, random_array, reference, relative_error

TOLERANCE = {"fp32": 2e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2}


def check(model, inputs, device, precision="fp32", **options):
    """Builds, compares with ONNX Runtime, and gives the names of the kernels."""
    with tk.build(model, device=device, precision=precision, **{"effort": 0, **options}) as engine:
        for each in inputs if isinstance(inputs, list) else [inputs]:
            outputs = engine.run(each)
            for name, expected in reference(model, each).items():
                assert relative_error(outputs[name], expected) <= TOLERANCE[precision], name
        return [kernel["name"] for kernel in engine.inspect()["kernels"]]


def conv_model(shape, filters, taps, tail="y = Relu(c)", **attributes):
    """A convolution of the input `x` with a bias, and what `tail` makes of its result `c`."""
    text = ", ".join(
        f"{name}={list(value) if isinstance(value, tuple) else value}" for name, value in attributes.items()
    )
    weights = random_array(filters, shape[1] // attributes.get("group", 1), *taps, seed=1)
    return make_model(
        f"g (float{list(shape)} x) => (y) {{ c = Conv{f'<{text}>' if text else ''}(x, w, b) {tail} }}".replace("'", ""),
        w=weights / np.float32(np.sqrt(weights[0].size)),
        b=random_array(filters, seed=2),
    )


def force(monkeypatch, template, tactic):
    monkeypatch.setattr(template, "tactics", lambda self: [tactic])


def use_gpu_tactics(monkeypatch, rng):
    """Each kernel gets a random one of the tactics that an H100 would time."""
    for template in (Product, Pointwise, Reduction):

        def tactics(self, own=template.tactics):
            options = replace(self.options, target=arch_target("sm_90"), effort=3)
            return rng.sample(own(replace(self, options=options)), 1)

        monkeypatch.setattr(template, "tactics", tactics)


def use_large_tactics(monkeypatch, rng):
    """Products that can get a random one of the tactics for large problems, with few programs for many tiles."""

    def tactics(self):
        target, plain = self.options.target, Product.tactics(self)
        self.options = replace(self.options, target=replace(target, multiprocessors=2))
        on_hopper = replace(self, options=replace(self.options, target=arch_target("sm_90")))
        large = on_hopper.team_tactics() if target.emulated or target.arch == 90 else []
        large += on_hopper.stacks() if self.op.lines else []
        return rng.sample(large, 1) + plain if large else plain

    for template in (TeamProduct, StackedConv):
        monkeypatch.setattr(template, "tactics", tactics)


def use_mapped_tactic(monkeypatch, number, **changes):
    """Each product that can gets that one of an H100's TMA tactics. Gives a list that their drafts are added to."""
    drafts = []

    def tactics(self):
        # With so few programs, each lasting one takes several tiles.
        target = self.options.target
        self.options = replace(self.options, target=replace(target, multiprocessors=2))
        mapped = replace(self, options=replace(self.options, target=arch_target("sm_90"))).mapped_tactics()
        if not mapped:
            return Product.tactics(self)
        tactic = replace(mapped[number], **changes)
        drafts.append(self.draft(tactic))
        return [tactic, *mapped]  # the others stand in if it needs more shared memory than the GPU has

    monkeypatch.setattr(TeamProduct, "tactics", tactics)
    return drafts


def use_merges(monkeypatch):
    """Stands in for the GPU's timings: a kernel's time by its number of parts. At first every merge wins."""
    table = {1: 1.0, 2: 1.0, 3: 1.0}
    monkeypatch.setattr(merging, "_LEAST_CHAINED_ROWS", 0)
    monkeypatch.setattr(Tuner, "is_timing", True)
    monkeypatch.setattr(Tuner, "measure", lambda self, templates: {x: table[len(x.parts)] for x in templates})
    return table


def generated_ptx(monkeypatch, model, arch, precision, **options):
    """(name, PTX) of each kernel of an engine for `arch`."""
    drafts, choose = [], Tuner.choose

    def record(self, *arguments):
        choices = choose(self, *arguments)
        drafts.extend(choice.draft for choice in choices.values())
        return choices

    monkeypatch.setattr(Tuner, "choose", record)
    tk.build(model, arch=arch, precision=precision, **options)
    target, function = arch_target(arch), "tensorkiln.compiler.tuning.toolchain:ptx"
    return [
        (draft.name, shared_pool().call(function, as_kernel(draft, target.arch), draft.stages, target))
        for draft in drafts
    ]

"""Small models that together reach every template and hand-written kernel, with sizes that fill no tile."""

import random
import threading
from dataclasses import replace
from functools import cache

import numpy as np

import tensorkiln as tk
from tensorkiln.compiler import merging
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.tuning.tuner import Tuner
from tests.compiler.test_merging import bottleneck
from tests.compiler.test_pooled_convs import PADDED, stem
from tests.compiler.tools import conv_model
from tests.quantize.models import residual, unguarded
from tests.sequences.test_detection import roi_align, suppression
from tests.sequences.test_recurrent import layer
from tests.support import make_model, random_array

OPEN = tk.Range(1, 9, 37)
_own = threading.local()


def transformer():
    body = """g (int64[N] ids, float[1,1,N] mask) => (y) { e = Gather(table, ids) n = LayerNormalization(e, gain)
        q = MatMul(n, wq) k = MatMul(n, wk) v = MatMul(n, wv) t = Transpose(k) s = MatMul(q, t) m = Add(s, mask)
        p = Softmax(m) a = MatMul(p, v) g = Gelu(a) y = MatMul(g, wo) }"""
    weights = {name: random_array(72, 40, seed=seed) / 8 for seed, name in enumerate(("wq", "wk", "wv"))}
    return make_model(body, table=random_array(11, 72), gain=random_array(72), wo=random_array(40, 13), **weights)


def folded_norm():
    body = """g (float[N,192] x) => (y) {
        p = MatMul(x, w) n = LayerNormalization(p, gain) q = MatMul(n, w) r = Add(q, n) y = MatMul(r, w) }"""
    return make_model(body, w=random_array(192, 192) / 14, gain=1 + random_array(192) / 4)


def squeeze_and_excite():
    body = """g (float[3,24,9,7] x) => (y) { d = Conv<group=24, pads=[1,1,1,1]>(x, wd) m = GlobalAveragePool(d)
        a = Conv(m, down) r = Relu(a) b = Conv(r, up) s = Sigmoid(b) g = Mul(d, s) y = Conv(g, down) }"""
    return make_model(body, wd=random_array(24, 1, 3, 3), down=random_array(8, 24, 1, 1), up=random_array(24, 8, 1, 1))


def one_node(shape, text, outputs="y", **constants):
    return make_model(f"g (float[{shape}] x) => ({outputs}) {{ {text} }}", **constants)


def eight_bits(precision):
    return residual(), {"precision": precision, "calibration": unguarded(random_array(4, 3, 8, 8)), "shapes": {"N": 3}}


def images(**options):
    return one_node("1,3,23,29", "y = Neg(x)"), {"preprocess": tk.ImageInput("rgb", "bgr", **options)}


def sized(model, **shapes):
    return model, {"shapes": shapes}


# Each gives a model and its options.
CASES = {
    "stem": lambda: (conv_model((2, 3, 22, 18), 40, (7, 7), strides=(2, 2), pads=(3, 3, 3, 3)), {}),
    "pooled_stem": lambda: sized(stem(("N", 3, 12, 40), f"y = {PADDED}(c)"), N=tk.Range(1, 2, 7)),
    "conv": lambda: sized(conv_model(("N", 64, 5, 7), 72, (3, 3), pads=(1, 1, 1, 1)), N=tk.Range(1, 1, 3)),
    "lines": lambda: sized(conv_model(("N", 32, 8, 9), 24, (3, 3), pads=(1, 1, 1, 1)), N=tk.Range(1, 1, 3)),
    "folded_norm": lambda: sized(folded_norm(), N=tk.Range(1, 9, 301)),
    "chain": lambda: sized(bottleneck(24, 200, "N", outputs="y, t"), N=tk.Range(1, 2, 5)),
    "gates": lambda: (squeeze_and_excite(), {}),
    "long_product": lambda: (one_node("3,4100", "y = MatMul(x, w)", w=random_array(4100, 35)), {"precision": "fp32"}),
    "wide_product": lambda: sized(
        one_node("N,192", "y = MatMul(x, w)", w=random_array(192, 328)), N=tk.Range(1, 9, 301)
    ),
    "transformer": lambda: sized(transformer(), N=OPEN),
    "int8": lambda: eight_bits("int8"),
    "fp8": lambda: eight_bits("fp8"),
    "reductions": lambda: (one_node("3,70001", "y = ReduceSum(x) z = ArgMax(x) p = Softmax<axis=1>(x)", "y, z, p"), {}),
    "resize": lambda: (one_node("1,5,7,9", 'y = Resize<mode="linear">(x, "", s)', s=np.float32([1, 1, 1.7, 2])), {}),
    "scatter": lambda: (one_node("5,7", "y = ScatterND(x, i, u)", i=[[4], [0]], u=random_array(2, 7)), {}),
    "top_k": lambda: (one_node("3,5003", "y, z = TopK(x, k)", "y, z", k=[77]), {}),
    "scan": lambda: sized(one_node("N,301", "y = CumSum(x, a) z = NonZero(x)", "y, z", a=1), N=OPEN),
    "determinant": lambda: (one_node("2,7,7", "y = Det(x)"), {}),
    "suppression": lambda: sized(suppression(), B=1, C=2, N=tk.Range(1, 100, 301)),
    "regions": lambda: sized(roi_align('mode="avg"'), B=6, H=OPEN, N=OPEN),
    "gru": lambda: sized(layer("GRU", 20, full=False), T=tk.Range(1, 3, 5), B=1),
    "lstm": lambda: sized(layer("LSTM", 256, full=False), T=3, B=515),
    "letterbox": images,
    "antialias": lambda: images(resize="crop", antialias=True),
}


def _subclasses(kind):
    return [each for child in kind.__subclasses__() for each in (child, *_subclasses(child))]


@cache
def _replace_timing():
    """For the rest of the process, chance takes the place of the GPU's timings."""
    for template in {each for each in _subclasses(Template) if "tactics" in vars(each)}:

        def tactics(self, own=template.tactics):
            self.options = replace(self.options, effort=3)
            found = list(own(self))
            _own.random.shuffle(found)
            for family in _own.families:  # which only large products would get
                if large := getattr(self, family, list)():
                    return _own.random.sample(large, len(large)) + found
            return found

        template.tactics = tactics
    merging._LEAST_CHAINED_ROWS = 0
    Tuner.is_timing = property(lambda self: _own.merges)
    Tuner.measure = lambda self, templates: dict.fromkeys(templates, 1.0)


def build_with_random_tactics(name, seed, arch):
    """Of each four seeds, the second merges all the kernels that it can, and the last two take the large tactics."""
    _replace_timing()
    _own.random = random.Random(f"{name} {seed}")
    mapped = ["mapped_tactics"] * (int(arch[3:]) >= 90)
    teams, strips = (["team_tactics"], ["strips"]) if arch == "sm_90" else ([], [])
    _own.merges, _own.families = seed % 4 == 1, [[], strips, ["stacks", *mapped], teams][seed % 4]
    model, options = CASES[name]()
    return tk.build(model, arch=arch, cache_dir=None, **{"precision": "fp16", **options})

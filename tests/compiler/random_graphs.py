"""Random ONNX graphs. Shapes are followed at a few sample inputs, so that sizes may be open."""

import random
from dataclasses import dataclass

import numpy as np

import tensorkiln as tk
from tests.support import make_model


@dataclass(frozen=True)
class Value:
    name: str
    shapes: tuple  # one for each sample

    @property
    def rank(self):
        return len(self.shapes[0])

    def fixed(self, axis):
        """The size of an axis, or None if it is open."""
        sizes = {shape[axis] for shape in self.shapes}
        return sizes.pop() if len(sizes) == 1 else None

    def least(self, axis):
        return min(shape[axis] for shape in self.shapes)


class RandomGraph:
    def __init__(self, seed, length=12):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.weights = [], {}
        usual = [self.rng.choice(sizes) for sizes in ((1, 2, 3), (1, 3, 8, 12, 16, 32), (3, 5, 8), (4, 7))]
        self.open = [axis for axis in (0, 2, 3) if self.rng.random() < 0.3]
        # The least, the usual and the most. Open axes grow by different amounts, so that no two look alike.
        growths = [(-1, 0, -1, -2), (0, 0, 0, 0), (2, 0, 5, 8)]
        samples = [
            [
                max(size + more * (axis in self.open), 1)
                for axis, (size, more) in enumerate(zip(usual, growth, strict=True))
            ]
            for growth in growths
        ]
        self.input = Value("x", tuple(map(tuple, samples)))
        self.values = [self.input]
        moves = [
            self.unary,
            self.binary,
            self.binary,
            self.with_constant,
            self.transpose,
            self.reshape,
            self.slice,
            self.pad,
        ]
        moves += [self.concat, self.reduce, self.softmax, self.conv, self.conv, self.pool, self.matmul, self.gather]
        while len(self.lines) < length:
            self.rng.choice(moves)(self.rng.choice(self.values[-3:]))

    def model(self):
        dimensions = ",".join(
            f"d{axis}" if axis in self.open else str(size) for axis, size in enumerate(self.input.shapes[0])
        )
        outputs = dict.fromkeys([self.values[-1].name, *(value.name for value in self.rng.sample(self.values[1:], 2))])
        return make_model(
            f"g (float[{dimensions}] x) => ({', '.join(outputs)}) {{ {' '.join(self.lines)} }}", **self.weights
        )

    def shapes(self):
        return {"x": tk.Range(*self.input.shapes)}

    def inputs(self):
        return [{"x": self.numbers.standard_normal(shape, np.float32)} for shape in dict.fromkeys(self.input.shapes)]

    def add(self, operator, operands, shape_of, *sources):
        """`shape_of` gets the sources' shapes as lists, and may change the first in place."""
        shapes = []
        for each in zip(*(source.shapes for source in sources), strict=True):
            each = [list(shape) for shape in each]
            result = shape_of(*each)
            shapes.append(tuple(each[0] if result is None else result))
        if max(map(np.prod, shapes)) <= 40_000 and min(map(np.prod, shapes)) > 0:
            names = [x.name if isinstance(x, Value) else self.constant(x) for x in operands]
            self.values.append(Value(f"t{len(self.values)}", tuple(shapes)))
            self.lines.append(f"{self.values[-1].name} = {operator}({', '.join(names)})")

    def constant(self, array):
        name = f"k{len(self.weights)}"
        self.weights[name] = np.asarray(array)
        return name

    def normal(self, *shape):
        return self.numbers.standard_normal(shape, np.float32)

    def unary(self, x):
        self.add(
            self.rng.choice(["Relu", "Sigmoid", "Tanh", "Abs", "Neg", "Erf", "LeakyRelu", "HardSwish"]), [x], list, x
        )

    def binary(self, x):
        def broadcasts(y):
            pairs = (
                [(a[axis], b[axis]) for a, b in zip(x.shapes, y.shapes, strict=True)]
                for axis in range(-min(x.rank, y.rank), 0)
            )
            return all(
                any(
                    all(map(test, sizes)) for test in (lambda p: p[0] == p[1], lambda p: p[0] == 1, lambda p: p[1] == 1)
                )
                for sizes in pairs
            )

        y = self.rng.choice([value for value in self.values if broadcasts(value)])
        self.add(self.rng.choice(["Add", "Mul", "Max"]), [x, y], np.broadcast_shapes, x, y)

    def with_constant(self, x):
        shape = [x.fixed(axis) or 1 if self.rng.random() < 0.4 else 1 for axis in range(x.rank)]
        self.add(self.rng.choice(["Add", "Mul", "Sub"]), [x, self.normal(*shape)], list, x)

    def transpose(self, x):
        order = self.rng.sample(range(x.rank), x.rank)
        self.add(f"Transpose<perm={order}>", [x], lambda shape: [shape[axis] for axis in order], x)

    def reshape(self, x):
        kept = self.rng.randrange(x.rank)
        common = int(np.gcd.reduce([np.prod(shape[kept:]) for shape in x.shapes]))
        factor = self.rng.choice([n for n in range(1, 9) if common % n == 0])
        tail = self.rng.choice([[-1], [factor, -1], [-1, factor], [factor, 1, -1]])
        if 2 <= kept + len(tail) <= 5:
            self.add(
                "Reshape", [x, [0] * kept + tail], lambda shape: np.empty(shape).reshape(shape[:kept] + tail).shape, x
            )

    def slice(self, x):
        axis, step = self.rng.randrange(x.rank), self.rng.choice([1, 1, 2, -1, -3])
        start, end = (self.rng.randrange(x.least(axis)), self.rng.choice([-1, 4, 999])) if step > 0 else (-1, -999)
        resize = lambda shape: shape.__setitem__(axis, len(range(shape[axis])[start:end:step]))  # noqa: E731
        self.add("Slice", [x, [start], [end], [axis], [step]], resize, x)

    def pad(self, x):
        pads = [self.rng.choice([0, 0, 0, 1, 2]) for _ in range(2 * x.rank)]
        grow = lambda shape: [size + pads[axis] + pads[x.rank + axis] for axis, size in enumerate(shape)]  # noqa: E731
        self.add("Pad", [x, pads, np.float32(self.rng.choice([0, 0, 1.5]))], grow, x)

    def concat(self, x):
        axis = self.rng.randrange(x.rank)
        others = lambda value: [shape[:axis] + shape[axis + 1 :] for shape in value.shapes]  # noqa: E731
        fitting = [value for value in self.values if value.rank == x.rank and others(value) == others(x)]
        parts = [x, *self.rng.choices(fitting, k=self.rng.choice([1, 1, 2, 9]))]
        self.rng.shuffle(parts)
        self.add(
            f"Concat<axis={axis}>",
            parts,
            lambda *shapes: shapes[0].__setitem__(axis, sum(s[axis] for s in shapes)),
            *parts,
        )

    def reduce(self, x):
        axes = self.rng.sample(range(x.rank), self.rng.choice([1, 1, 2]))
        keep = x.rank - len(axes) < 2 or self.rng.random() < 0.7
        operator = f"Reduce{self.rng.choice(['Mean', 'Max', 'Sum', 'L2'])}<keepdims={int(keep)}>"
        self.add(operator, [x, axes], lambda shape: np.zeros(shape).sum(tuple(axes), keepdims=keep).shape, x)

    def softmax(self, x):
        self.add(f"Softmax<axis={self.rng.randrange(x.rank)}>", [x], list, x)

    def window(self, x):
        """Attributes for a sliding window over all axes but the first two, and the sizes that it gives."""
        space = range(2, x.rank)
        taps = [self.rng.randint(1, min(3, x.least(axis))) for axis in space]
        strides = [self.rng.choice([1, 1, 2]) for _ in space]
        pads = [self.rng.randrange(tap) for tap in taps * 2]
        reach = [tap - before - after for tap, before, after in zip(taps, pads, pads[len(taps) :], strict=False)]
        sizes = lambda shape: [(size - r) // s + 1 for size, r, s in zip(shape[2:], reach, strides, strict=True)]  # noqa: E731
        return f"kernel_shape={taps}, strides={strides}, pads={pads}", taps, sizes

    def conv(self, x):
        if x.rank >= 3 and (channels := x.fixed(1)):
            groups = self.rng.choice([1, 1, channels, *(n for n in (2, 4) if channels % n == 0)])
            filters = self.rng.choice([channels, groups * 2, groups * 8])
            attributes, taps, sizes = self.window(x)
            weights = self.normal(filters, channels // groups, *taps)
            operands = [x, weights / np.float32(np.sqrt(weights[0].size)), self.normal(filters)]
            self.add(
                f"Conv<group={groups}, {attributes}>", operands, lambda shape: [shape[0], filters, *sizes(shape)], x
            )

    def pool(self, x):
        if x.rank >= 3:
            attributes, _, sizes = self.window(x)
            self.add(
                f"{self.rng.choice(['Max', 'Average'])}Pool<{attributes}>",
                [x],
                lambda shape: shape[:2] + sizes(shape),
                x,
            )

    def matmul(self, x):
        depth, columns = x.fixed(-1), self.rng.choice([3, 16])
        if depth:
            self.add(
                "MatMul",
                [x, self.normal(depth, columns) / np.float32(depth**0.5)],
                lambda shape: [*shape[:-1], columns],
                x,
            )
        else:
            self.add('Einsum<equation="...ik,...jk->...ij">', [x, x], lambda shape: [*shape[:-1], shape[-2]], x)

    def gather(self, x):
        axis = self.rng.randrange(x.rank)
        chosen = [self.rng.randrange(-x.least(axis), x.least(axis)) for _ in range(self.rng.randint(1, 5))]
        self.add(f"Gather<axis={axis}>", [x, chosen], lambda shape: shape.__setitem__(axis, len(chosen)), x)

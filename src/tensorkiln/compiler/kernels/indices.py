"""Index expressions, masks and memory accesses as Triton code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.graph.primitives import Bound
from tensorkiln.compiler.kernels.code import Code, Value, is_wide, type_name
from tensorkiln.compiler.storage import Region
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Buffer
from tensorkiln.plan.sizes import Atom, Size

ROWS, COLUMNS, FLAT = "[:, None]", "[None, :]", ""
_ALIGNED = 16  # elements, which are whole vectors of any type
Span = tuple[Size, Value]  # positions along one axis of a tile: as an index, and in the kernel
Order = Callable[[Size], Size]  # which of a tile's positions each lane takes


class Indices:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.accesses: list[Size] = []  # every address in a tensor that is no weight
        self.spans: dict[Size, tuple[Size, int]] = {}  # the first position and the length of each tile's variable
        self._variables: dict[Atom, Value] = {}
        self._lanes: dict[str, Value] = {}
        self._column_counts: dict[str, int] = {}
        self._tails: dict[str, Value] = {}
        self._forwarded: dict[tuple[Buffer, Size], Value] = {}

    def variable(self, stem: str, extent: Size, value: Value) -> Size:
        """An index variable for `value`. Where the value is out of range, every use of it must be masked."""
        variable = sizes.index(self.code.fresh(stem), extent)
        if atom := sizes.as_atom(variable):
            if is_wide(extent):
                value = self.code.let("tl.cast({0}, tl.int64)", value)
            self._variables[atom] = value
        return variable

    def program(self, extent: Size, axis: int = 0) -> Size:
        """`extent` is the grid's."""
        if not isinstance(extent, int) and axis == 0:
            self.code.end_programs_from(self.render(extent))
        return self.variable("program", extent, self.code.let(f"tl.program_id({axis})", stem="program"))

    def lanes(self, block: int, orientation: str) -> Span:
        """A new tile axis, over range(block)."""
        name = self.code.fresh("lane")
        self._lanes[name] = value = self.code.define(name, self._lane_text(block, orientation), 0, frozenset([name]))
        if orientation == COLUMNS:
            self._column_counts[name] = block
        lane = self.variable("lane", block, value)
        self.spans[lane] = 0, block
        return lane, value

    def covered_by(self, positions: Size) -> tuple[Value, int]:
        """The first of some consecutive positions along one tile axis, and how many they are."""
        (variable,) = (x for x in map(sizes.of_atom, sizes.variables(positions)) if x in self.spans)
        start, count = self.spans[variable]
        return self.render(positions - variable + start), count

    def _lane_text(self, block: int, orientation: str) -> str:
        return f"tl.arange(0, {block}){orientation}"

    def columns_among(self, tiles: frozenset[str]) -> tuple[Value, int]:
        """The lanes that run across a tile, and how many they are."""
        (name,) = tiles & self._column_counts.keys()
        return self._lanes[name], self._column_counts[name]

    def tile(
        self, stem: str, extent: Size, number: Size, block: int, orientation: str, order: Order | None = None
    ) -> Span:
        """The positions in tile `number` of range(extent). Accesses that use them are masked past the end."""
        lane, lanes = self.lanes(block, orientation)
        return self._span(stem, extent, number * block, block, self.render(order(lane)) if order else lanes, block)

    def column_piece(self, extent: Size, number: Size, block: int, place: Size, width: int) -> Span:
        """One of the equal parts of a tile of columns. All of it may lie past the end."""
        return self._span("n", extent, number * block + place * width, width, self.lanes(width, COLUMNS)[1], block)

    def _span(self, stem: str, extent: Size, start: Size, length: int, lanes: Value, block: int) -> Span:
        value = self.code.let("{0} + {1}", self.render(start), lanes, stem=stem)
        if extent % block != 0:
            self.mask_past(lanes, value, extent)
        variable = self.variable(stem, extent, value)
        self.spans[variable] = start, length
        return variable, value

    def mask_past(self, lanes: Value, positions: Value, extent: Size) -> None:
        (name,) = lanes.tiles
        self._tails[name] = self.code.let("{0} < {1}", positions, self.render(extent), stem="inside")

    def render(self, size: Size) -> Value:
        if isinstance(size, int):
            return Value(str(size))
        return self.code.recall(size) or self.code.remember(size, self._sum(size))

    def _sum(self, size: Size) -> Value:
        """Adds scalars first, then each tile axis' terms, so that few additions are on whole tiles, or in loops."""
        wide = is_wide(size) or any(is_wide(sizes.from_terms([term])) for term in sizes.terms(size))
        partial: dict[tuple[int, int, tuple[str, ...]], Value] = {}
        for monomial, coefficient in sizes.terms(size):
            term = self._term(monomial, coefficient, wide)
            key = (len(term.tiles), term.level, tuple(sorted(term.tiles)))
            partial[key] = self.code.let("{0} + {1}", partial[key], term, stem="i") if key in partial else term
        result, *rest = (partial[key] for key in sorted(partial, key=lambda key: (key[1], key[0])))
        for term in rest:
            result = self.code.let("{0} + {1}", result, term, stem="i")
        return result

    def _term(self, monomial: Sequence[Atom], coefficient: int, wide: bool) -> Value:
        if not monomial:
            return Value(str(coefficient))
        result, *factors = sorted(map(self._atom, monomial), key=lambda value: len(value.tiles))
        if wide:
            result = self.code.let("tl.cast({0}, tl.int64)", result, stem="i")
        # The coefficient comes last, since that is how Triton learns that an address is aligned.
        for factor in [*factors, *([Value(str(coefficient))] if coefficient != 1 else [])]:
            result = self.code.let("{0} * {1}", result, factor, stem="i")
        return result

    def _atom(self, atom: Atom) -> Value:
        if atom.name:
            return self._variables[atom] if atom.kind == "index" else self.code.symbol(sizes.of_atom(atom))
        left, right = atom.operands
        let, render = self.code.let, self.render
        if atom.kind in ("min", "max"):
            return let(f"tl.{atom.kind}imum({{0}}, {{1}})", render(left), render(right), stem="i")
        # Triton's division rounds toward zero, and ours down.
        if sizes.lowest(left) >= 0 and sizes.lowest(right) >= 0:
            return let("{0} // {1}" if atom.kind == "div" else "{0} % {1}", render(left), render(right), stem="i")
        if isinstance(right, int):
            turns = -(sizes.lowest(left) // right)
            template = f"{{0}} // {right} - {turns}" if atom.kind == "div" else f"{{0}} % {right}"
            return let(template, render(left + turns * right), stem="i")
        quotient = let("maths.floor_divide({0}, {1})", render(left), render(right), stem="i")
        return (
            quotient if atom.kind == "div" else let("{0} - {1} * {2}", render(left), quotient, render(right), stem="i")
        )

    def holds(self, bounds: Iterable[Bound]) -> Value | None:
        """Where all of `bounds` hold. None is everywhere."""
        tests = []
        for position, extent in bounds:
            if indexing.never_hold([(position, extent)]):
                return self.code.let("tl.full((), 0, tl.int1)")
            if sizes.lowest(position) < 0:
                tests.append(self.code.let("{0} >= 0", self.render(position)))
            if not sizes.known_le(position + 1, extent):
                tests.append(self.code.let("{0} < {1}", self.render(position), self.render(extent)))
        return self.all_of(tests)

    def all_of(self, tests: Iterable[Value | None]) -> Value | None:
        result = None
        for test in sorted(filter(None, tests), key=lambda value: (value.level, len(value.tiles))):
            result = self.code.let("{0} & {1}", result, test, stem="mask") if result else test
        return result

    def mask(self, tiles: frozenset[str], condition: Value | None = None) -> Value | None:
        """`condition`, in those lanes along `tiles` that are inside the kernel's domain."""
        tiles |= condition.tiles if condition else frozenset()
        return self.all_of([condition, *(tail for name, tail in self._tails.items() if name in tiles)])

    def spread(self, offset: Value, tiles: frozenset[str]) -> Value:
        """`offset`, broadcast along `tiles` too."""
        for name, lanes in self._lanes.items():
            if name in tiles - offset.tiles:
                offset = self.code.let("{0} + {1} * 0", offset, lanes, stem="i")
        return offset

    def load_at(
        self,
        pointer: Value,
        offset: Value,
        condition: Value | None,
        tiles: frozenset[str] = frozenset(),
        cache: str = "",
    ) -> Value:
        mask = self.mask(offset.tiles | tiles, condition)
        offset = self.spread(offset, tiles | (mask.tiles if mask else frozenset()))
        return self._read(pointer, offset, mask, cache)

    def _read(self, pointer: Value, offset: Value, mask: Value | None, cache: str) -> Value:
        template = (
            "tl.load({0} + {1}" + (", {2}, 0.0" if mask else "") + (f', cache_modifier="{cache}")' if cache else ")")
        )
        return self.code.let(template, pointer, offset, *filter(None, [mask]), stem="x")

    def load_column(self, pointer: Value, offset: Value) -> Value:
        """A number for each row of a product's tile."""
        mask = self.mask(offset.tiles)
        call = "maths.norms.load_column({0} + {1}" + (", {2})" if mask else ")")
        return self.code.let(call, pointer, offset, *filter(None, [mask]), stem="x")

    def load(self, region: Region, index: Sequence[Size], condition: Value | None) -> Value:
        """In the type that arithmetic uses."""
        value = None if condition else self._forwarded.get((region.buffer, region.address(tuple(index))))
        if value is None:
            pointer = self.code.pointer(region.buffer, region.dtype, "read")
            value = self.load_at(pointer, self._offset(region, index), condition)
        wide = dtypes.computed_as(region.dtype)
        if wide != region.dtype or wide == dtypes.BOOL:
            value = self.code.let(f"maths.cast({{0}}, {type_name(wide)})", value, stem="x")
        return replace(value, zero_outside=True)

    def forward(self, region: Region, index: Sequence[Size], value: Value) -> None:
        """Instead of a store: loads from just this address get `value`, as memory would have rounded it."""
        rounded = self.code.let(f"maths.cast({{0}}, {type_name(region.dtype)})", value)
        self._forwarded[region.buffer, region.address(tuple(index))] = rounded

    def store(
        self, region: Region, index: Sequence[Size], value: Value, condition: Value | None = None, call: str = "store"
    ) -> None:
        pointer = self.code.pointer(region.buffer, region.dtype, region.access)
        if isinstance(region.offset, int) and region.offset > 0 and region.offset % _ALIGNED == 0:
            # As an argument, so that kernels which fill different parts of a concat are one to compile and time.
            start = self.code.symbol(region.offset // _ALIGNED)
            pointer = self.code.let(f"{{0}} + {{1}}.to(tl.int64) * {_ALIGNED}", pointer, start)
            region = replace(region, offset=0)
        offset = self._offset(region, index)
        mask = self.mask(offset.tiles | value.tiles, condition)
        offset = self.spread(offset, value.tiles | (mask.tiles if mask else frozenset()))
        stored = dtypes.UINT8 if region.dtype == dtypes.BOOL else region.dtype
        text = (
            value.text
            if stored == dtypes.computed_as(stored) == region.dtype
            else f"maths.cast({value}, {type_name(stored)})"
        )
        self._write(call, f"{pointer} + {offset}, {text}{f', {mask}' if mask else ''}")

    def _write(self, call: str, arguments: str) -> None:
        self.code.line(f"tl.{call}({arguments})")

    def _offset(self, region: Region, index: Sequence[Size]) -> Value:
        address = region.address(tuple(index))
        if region.buffer.space != "weight":
            self.accesses.append(address)
        return self.render(address)

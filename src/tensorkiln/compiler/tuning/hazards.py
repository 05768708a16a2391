"""Finds kernels that an assembler before CUDA 13.3 got wrong, by reading their machine code.

Those assemblers may give away the registers that hold a Hopper tensor-core instruction's left operand: before the
instruction has read them, or while a loop needs them for its next turn. The results are then silently wrong.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

_FIRST_SOUND_PTX = (9, 3)  # CUDA 13.3's
_VERSION = re.compile(r"\.version (\d+)\.(\d+)")
_REGISTER_OPERAND = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, \{")  # in PTX

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(.*?)\s*;")
_PRODUCT = re.compile(r"\wGMMA\S* R\d+, R(\d+)")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (0x[0-9a-f]+)")
_JUMP = re.compile(r"BRA\S* (?:\S+, )?(0x[0-9a-f]+)")
_RESULT = re.compile(r"(\S+) (?:P\w, )?R(\d+)\b")
_NO_RESULT = ("ST", "LDGSTS", "RED", "WARPSYNC", "BAR", "R2UR", "ISETP", "FSETP", "RET")


def is_at_risk(ptx: str) -> bool:
    version = _VERSION.search(ptx)
    assert version is not None
    return (int(version[1]), int(version[2])) < _FIRST_SOUND_PTX and bool(_REGISTER_OPERAND.search(ptx))


def loses_an_operand(disassembly: str) -> bool:
    found = _INSTRUCTION.findall(disassembly)
    places = {int(address, 16): place for place, (address, _) in enumerate(found)}
    code = [text for _, text in found]
    jumps = ((places.get(int(jump[1], 16), end), end) for end, text in enumerate(code) if (jump := _JUMP.match(text)))
    loops = [code[start : end + 1] for start, end in jumps if start < end]
    return _overwrites_pending(code) or any(_overwrites_pending(body * 2) or _overwrites_held(body) for body in loops)


def _overwrites_pending(code: Sequence[str]) -> bool:
    groups: list[set[int]] = [set()]  # of operands in flight; the last is still open
    for text in code:
        if wait := _WAIT.match(text):
            groups = groups[-1 - int(wait[1], 16) :]
        elif "GMMA" in text:
            groups[-1] |= _operand(text)
            groups += [set()] * ("gsb0" in text)
        elif any(group & _written(text) for group in groups):
            return True
    return False


def _overwrites_held(body: Sequence[str]) -> bool:
    """Whether a loop writes to an operand that it reads from before the loop."""
    written: set[int] = set()
    held: set[int] = set()
    for text in body:
        held |= _operand(text) - written
        written |= _written(text)
    return bool(held & written)


def _operand(text: str) -> set[int]:
    product = _PRODUCT.match(text)
    return set(range(int(product[1]), int(product[1]) + 4)) if product else set()


def _written(text: str) -> set[int]:
    result = _RESULT.match(text)
    if not result or result[1].startswith(_NO_RESULT):
        return set()
    name, first = result[1], int(result[2])
    is_quad = ".128" in name or (name.startswith("LDSM") and name.endswith(".4"))
    is_pair = name.startswith(("LD", "CS2R", "IMAD.WIDE")) and bool(re.search(r"\.64|\.2$|WIDE|CS2R$", name))
    return set(range(first, first + (4 if is_quad else 2 if is_pair else 1)))

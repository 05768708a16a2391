"""The check for operands that old assemblers lose."""

import pytest

from tensorkiln.compiler.tuning.hazards import is_at_risk, loses_an_operand

PRODUCT = "HGMMA.64x32x16.F32 R24, R56, gdesc[UR4], R24, gsb0"
OTHER = "HGMMA.64x32x16.F32 R40, R60, gdesc[UR4], R40, gsb0"
WRITE, AGAIN = "@P1 LDS.64 R58, [R3]", "@P0 BRA 0x10"


def wait(pending):
    return f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}"


@pytest.mark.parametrize(
    ("code", "is_lost"),
    [
        ([WRITE, PRODUCT, wait(0), WRITE], False),
        ([WRITE, PRODUCT, WRITE, wait(0)], True),
        ([WRITE, PRODUCT, OTHER, wait(1), WRITE], False),
        ([WRITE, OTHER, PRODUCT, wait(1), WRITE], True),
        ([WRITE, PRODUCT, "STS [R3], R56", "MOV R60, R56", wait(0), AGAIN], False),
        ([WRITE, PRODUCT, wait(0), WRITE, AGAIN], True),
        (["NOP", "LDS.128 R56, [R3]", PRODUCT, wait(0), WRITE, AGAIN], False),
        (["NOP", "LDS.128 R56, [R3]", PRODUCT, wait(1), AGAIN], True),
    ],
)
def test_operands_must_outlast_their_readers(code, is_lost):
    assert loses_an_operand("".join(f"  /*{16 * n:04x}*/   {text} ;\n" for n, text in enumerate(code))) == is_lost


def test_only_register_operands_and_old_assemblers_are_at_risk():
    product = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r1,%r2}, "
    assert is_at_risk(f".version 8.7\n{product}{{%r3,%r4}}, %rd2")
    assert not is_at_risk(f".version 9.4\n{product}{{%r3,%r4}}, %rd2")
    assert not is_at_risk(f".version 8.7\n{product}%rd1, %rd2")

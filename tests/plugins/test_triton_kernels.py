"""Plugins whose kernels are in Triton."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import triton
import triton.language as tl

import tensorkiln as tk
from tests.conftest import ROOT
from tests.plugins.support import GROUP_NORM_FILE, custom_model, group_norm, kernel_names
from tests.support import random_array, relative_error

SCALE, BIAS = random_array(8, seed=1), random_array(8, seed=2)
SHAPES = {"n": tk.Range(1, 2, 4), "h": tk.Range(1, 8, 64), "w": tk.Range(1, 8, 64)}
HALF = tl.constexpr(0.5)


def model(body="[norm] y = example.GroupNorm<groups=4>(x, s, b)"):
    text = f"g (float[n,8,h,w] x) => (float[n,8,h,w] y) {{ {body} }}"
    return custom_model(text, s=SCALE, b=BIAS, k=random_array(8, 8, 1, 1))


def normalized(x):
    return group_norm.reference(x, SCALE, BIAS, groups=4, eps=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_the_group_norm_example_takes_any_batch_and_size(device, precision, tolerance):
    engine = tk.build(model(), plugins=[group_norm], device=device, precision=precision, shapes=SHAPES, effort=0)
    for x in (random_array(1, 8, 3, 5), random_array(3, 8, 37, 64) + 2):
        assert relative_error(engine.run(x)["y"], normalized(x)) < tolerance
    (kernel,) = (each for each in engine.inspect()["kernels"] if "GroupNorm" in each["name"])
    assert (kernel["precision"], kernel["nodes"]) == (precision, ["norm"])


def test_the_group_norm_example_takes_at_most_fifty_lines_and_checks_itself():
    assert len(GROUP_NORM_FILE.read_text().splitlines()) <= 50
    printed = subprocess.run([sys.executable, GROUP_NORM_FILE], capture_output=True, text=True, check=True).stdout
    assert "matches the reference" in printed


def saved_group_norm(folder, **options):
    engine = tk.build(model(), plugins=[GROUP_NORM_FILE], shapes=SHAPES, effort=0, **options)
    engine.save(folder / "norm.engine")
    return folder / "norm.engine"


def test_the_engine_file_holds_the_compiled_kernel(tmp_path):
    path = saved_group_norm(tmp_path, arch="sm_90", precision="fp16")
    assert any("GroupNorm" in kernel["name"] for kernel in tk.inspect(path)["kernels"])
    assert b"\x7fELF" in path.read_bytes() and b"triton.jit" not in path.read_bytes()


@pytest.mark.gpu
def test_an_engine_runs_in_a_process_that_never_imported_its_plugin(tmp_path):
    saved_group_norm(tmp_path, device="cuda")
    np.save(tmp_path / "x.npy", x := random_array(3, 8, 20, 33))
    script = (
        "import sys, numpy as np, tensorkiln as tk\n"
        "np.save('y.npy', tk.load('norm.engine').run(np.load('x.npy'))['y'])\n"
        "assert not [name for name in sys.modules if name == 'triton' or 'tensorkiln' in name and 'plugin' in name]"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert relative_error(np.load(tmp_path / "y.npy"), normalized(x)) < 1e-5


def test_the_cpu_uses_the_composed_form_or_refuses_by_name():
    with pytest.raises(tk.ModelError, match="'GroupNorm' has no composed form"):
        tk.build(model(), plugins=[group_norm], device="cpu", shapes=SHAPES)

    def composed(net, x, scale, bias, *, groups, eps):
        return net.op("GroupNormalizationPlugin", x, scale, bias, num_groups=groups, eps=eps, domain="TRT")

    both, x = replace(group_norm, composed=composed, reference=None), random_array(2, 8, 4, 4)
    assert (
        relative_error(tk.build(model(), plugins=both, device="cpu", shapes=SHAPES).run(x)["y"], normalized(x)) < 1e-5
    )
    assert "matches its composed form" in str(tk.check_plugin(both, x, SCALE, BIAS, attributes={"groups": 4}))


def test_verify_uses_the_reference_and_blames_a_kernel_that_differs(device):
    body = """c = Conv(x, k) [first] a = example.GroupNorm<groups=4>(c, s, b) r = Add(a, c)
              [second] d = example.GroupNorm<groups=2>(r, s, b) y = Mul(d, r)"""
    options = {"device": device, "shapes": SHAPES, "effort": 0}
    assert tk.verify(model(body), plugins=[group_norm], **options)
    wrong = replace(group_norm, reference=lambda *x, groups, eps: group_norm.reference(*x, groups=4, eps=eps))
    assert tk.verify(model(body), plugins=[wrong], **options).first_wrong.node == "second"
    assert not tk.check_plugin(wrong, random_array(2, 8, 4, 4), SCALE, BIAS, attributes={"groups": 2}, device=device)


@triton.jit
def halved(x):
    return x * HALF


def two_steps(extra):
    """Helpers, constants, a closure, a table, a workspace, two launches and several outputs."""
    offset = tl.constexpr(extra)

    @triton.jit
    def lookup(codes, table, scratch, y, count, BLOCK: tl.constexpr = 64):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(scratch + at, tl.load(table + tl.load(codes + at, at < count, other=0)), at < count)
        tl.debug_barrier()
        tl.store(y + at, halved(tl.load(scratch + at, at < count)) + offset, at < count)

    @triton.jit
    def summarize(x, mean, large, count, limit, BLOCK: tl.constexpr):
        values = tl.load(x + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < count, other=0.0)
        tl.store(mean, tl.sum(values) / count.to(tl.float32))
        tl.store(large, tl.sum((values > limit.to(tl.float32)).to(tl.int32)))

    def reference(codes, table, *, limit):
        y = table[codes] ** 2 / 2 + extra
        return y, y.mean(keepdims=True), (y > limit).sum(keepdims=True)

    @tk.plugin("Two steps", kernel="triton", dtypes=["int32"], reference=reference)
    def plugin(gpu, codes, table: np.ndarray, *, limit: float = 1.5):
        count = codes.size
        rooms = gpu.workspace([count], "float32"), gpu.output(codes.shape, "float32")
        y = gpu.launch(lookup, (count + 63) // 64, codes, table**2, *rooms, count)
        rooms = gpu.output([1], "float32"), gpu.output([1], "int32")
        return y, *gpu.launch(summarize, 1, y, *rooms, count, limit, BLOCK=triton.next_power_of_2(gpu.largest(count)))

    return plugin


CODES, TABLE = np.arange(150, dtype=np.int32) % 7, random_array(7)


@pytest.mark.parametrize("shapes", [None, {"codes": tk.Range(1, 100, 200)}])
def test_kernels_use_helpers_tables_and_each_others_results(device, shapes):
    result = tk.check_plugin(two_steps(1.0), CODES, TABLE, device=device, shapes=shapes)
    assert result and len(result.outputs) == 3, result


def test_the_cache_follows_a_kernels_constants(tmp_path):
    text = "g (int32[150] x) => (float[150] y) { y = Steps(x, table) }"
    onnx.save(custom_model(text, table=TABLE), path := tmp_path / "model.onnx")
    for extra in (1.0, 2.0, 1.0):
        tk.build(path, plugins=[replace(two_steps(extra), name="Steps")], arch="sm_90", cache_dir=tmp_path)
    assert len(tk.Cache(tmp_path).entries()) == 2


def test_a_script_defines_a_kernel_with_helpers_from_its_neighbour(tmp_path):
    imports = "import numpy as np, triton, triton.language as lang, tensorkiln as tk\n"
    (tmp_path / "helpers.py").write_text(
        f"{imports}STEP = lang.constexpr(3)\n@triton.jit\ndef step(x):\n    return x + STEP\n"
    )
    (tmp_path / "main.py").write_text(f"""{imports}import helpers
from triton.language import load
STEP = lang.constexpr(10)
@triton.jit
def step(x, y):
    lang.store(y, helpers.step(load(x)) * STEP)
@tk.plugin("Step", kernel="triton")
def plugin(gpu, x):
    return gpu.launch(step, 1, x, gpu.output([1], x.dtype))
network = tk.Network()
network.output(plugin(network, network.input("x", [1])), "y")
tk.build(network, arch="sm_90")
print(tk.build(network, device="emulator").run(np.float32([1]))["y"])
""")
    done = subprocess.run([sys.executable, tmp_path / "main.py"], capture_output=True, text=True)
    assert done.stdout == "[40.]\n", done.stderr


def test_limits_and_requirements_are_refused_by_name():
    with pytest.raises(tk.ModelError, match=r"Two steps.*workspace is 600 bytes"):
        tk.check_plugin(two_steps(0.0), CODES, TABLE, device="emulator", workspace_bytes=100)
    with pytest.raises(tk.ModelError, match="'Two steps' takes int32, but an input is int64"):
        tk.check_plugin(two_steps(0.0), CODES.astype(np.int64), TABLE, device="emulator")
    with pytest.raises(tk.ModelError, match=r"GroupNorm.*the channels of x.*8 and 6"):
        tk.build(
            model("y = example.GroupNorm<groups=3>(x, s, b)"), plugins=group_norm, device="emulator", shapes=SHAPES
        )


@triton.jit
def odd_tile(x, y):
    tl.store(y + tl.arange(0, 3), tl.load(x + tl.arange(0, 3)))


@pytest.mark.parametrize("options", [{"arch": "sm_90"}, {"device": "emulator"}])
def test_a_kernel_that_is_invalid_is_named(options):
    broken = tk.plugin("Broken", kernel="triton")(lambda gpu, x: gpu.launch(odd_tile, 1, x, gpu.output([3], x.dtype)))
    with pytest.raises(tk.Error, match=r"(?s)Broken.*power of 2"):
        engine = tk.build(custom_model("g (float[3] x) => (float[3] y) { y = Broken(x) }"), plugins=broken, **options)
        engine.run(np.zeros(3, np.float32))


def test_a_kernel_between_convolutions_needs_no_more_than_one_copy():
    body = "c = Conv(x, k) a = example.GroupNorm<groups=4>(c, s, b) y = Conv(a, k)"
    options = {"device": "emulator", "precision": "fp16", "shapes": SHAPES}
    bare = tk.build(model("c = Conv(x, k) r = Relu(c) y = Conv(r, k)"), **options)
    names = kernel_names(tk.build(model(body), plugins=group_norm, **options))
    assert len(names) <= len(kernel_names(bare)) + 2, names


def test_the_code_of_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
    # From a file, since Triton reads a kernel's source.
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)))
    assert [plugin.kernel for plugin in tk.Plugin.load("page.py")] == [None, "triton", "cuda"]


def test_a_kernel_survives_the_quantizing_of_an_old_model():
    text = """g (float[1,32,4,4] x) => (float[1,32,4,4] y) {
        c = Conv(x, k) a = example.GroupNorm<groups=4>(c, s, s) y = Conv(a, k) }"""
    old = custom_model(text, opset=11, s=random_array(32), k=random_array(32, 32, 1, 1))
    samples = [{"x": random_array(1, 32, 4, 4, seed=seed)} for seed in range(4)]
    assert tk.verify(old, samples[0], plugins=group_norm, device="emulator", precision="int8", calibration=samples)

"""Plugins whose kernels are in CUDA C. They compile without a GPU."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler.plugins import nvrtc
from tests.plugins.support import custom_model, kernel_names
from tests.support import random_array, relative_error

SOURCE = """
template <typename T>
__global__ void __launch_bounds__(128) centre_rows(
    const T* __restrict__ x, const float* unused, T* y, float* means, long long width, float gain) {
    extern __shared__ float partial[];
    const T* row = x + blockIdx.x * width;
    float total = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) total += float(row[i]);
    partial[threadIdx.x] = total;
    __syncthreads();
    float mean = 0;
    for (int i = 0; i < blockDim.x; ++i) mean += partial[i] / width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) y[blockIdx.x * width + i] = T((float(row[i]) - mean) * gain);
    if (threadIdx.x == 0) means[blockIdx.x] = mean;
}
"""
SHAPES = {"n": tk.Range(1, 8, 300), "w": tk.Range(1, 100, 1000)}
MODEL = custom_model(
    """g (float[n,w] x) => (float[n,w] y, float[n] means) {
        t = Tanh(x) [centre] c, means = example.Centre<gain=1.5>(t) y = Add(c, x) }"""
)


def centre(source=SOURCE, name="centre_rows", **keywords):
    # More shared memory than a kernel gets without asking for it.
    kernel = tk.CudaKernel(source, name, threads=128, shared_bytes=64 << 10)

    @tk.plugin("Centre", kernel="cuda", dtypes=["float32", "float16", "bfloat16"], **keywords)
    def plugin(gpu, x, *, gain: float):
        rows, width = x.shape
        return gpu.launch(kernel, rows, x, None, gpu.output(x.shape, x.dtype), gpu.output([rows], "f4"), width, gain)

    return plugin


def check(engine, tolerance):
    for x in (random_array(1, 3), random_array(300, 999) + 1, random_array(5, 130)):
        t, outputs = np.tanh(x.astype(np.float64)), engine.run(x)
        assert relative_error(outputs["y"], (t - t.mean(1, keepdims=True)) * 1.5 + x) < tolerance
        assert np.abs(outputs["means"] - t.mean(1)).max() < tolerance


@pytest.fixture
def needs_nvrtc():
    try:
        nvrtc.version()
    except tk.ModelError:
        pytest.skip("needs the nvrtc extra")


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3), ("bf16", 2e-2)])
def test_a_cuda_kernel_runs_between_generated_ones(precision, tolerance):
    engine = tk.build(MODEL, plugins=[centre()], device="cuda", precision=precision, shapes=SHAPES, effort=0)
    assert "plugin_Centre" in kernel_names(engine)
    check(tk.load(engine.to_bytes()), tolerance)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_cuda_kernel_is_compiled_into_the_engine(needs_nvrtc, precision):
    plan = tk.build(MODEL, plugins=[centre()], arch="sm_90", precision=precision, shapes=SHAPES).plan
    (kernel,) = (each for each in plan.kernels if each.name == "plugin_Centre")
    assert kernel.parameters == (f"*{precision}", f"*{precision}", "*fp32", "i32")
    assert (kernel.warps, kernel.shared_bytes, kernel.overlaps, kernel.hidden_parameters) == (4, 64 << 10, False, 0)
    assert kernel.cubin.startswith(b"\x7fELF") and b"\0.text.plugin_Centre\0" in kernel.cubin
    assert plan.target.driver_version // 1000 >= nvrtc.version() // 1000


def test_a_kernel_may_have_c_linkage(needs_nvrtc):
    source = SOURCE.replace("template <typename T>", 'typedef float T;\nextern "C"')
    assert "plugin_Centre" in kernel_names(tk.build(MODEL, plugins=[centre(source)], arch="sm_90", shapes=SHAPES))


def test_the_cache_follows_the_source(needs_nvrtc, tmp_path):
    for source in (SOURCE, SOURCE.replace("* gain", "/ gain"), SOURCE):
        tk.build(MODEL, plugins=[centre(source)], arch="sm_90", shapes=SHAPES, cache_dir=tmp_path)
    assert len(tk.Cache(tmp_path).entries()) == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("float mean = 0;", "float mean = nothing;", r"\.cu\(11\).*nothing"),
        ("const T* __restrict__ x", "T* x", "centre_rows"),  # a kernel must not write its inputs
        ("float* means", "int* means", "centre_rows"),
    ],
)
def test_a_compiler_error_names_the_plugin(needs_nvrtc, old, new, message):
    with pytest.raises(tk.ModelError, match=f"(?s)Centre.*'centre'.*{message}"):
        tk.build(MODEL, plugins=[centre(SOURCE.replace(old, new))], arch="sm_90", shapes=SHAPES)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_other_devices_use_the_composed_form_or_refuse_by_name(device):
    with pytest.raises(tk.ModelError, match="'Centre' has no composed form, only CUDA C"):
        tk.build(MODEL, plugins=[centre()], device=device, shapes=SHAPES)

    def composed(net, x, *, gain):
        return (x - net.op("ReduceMean", x, axes=[1])) * gain, net.op("ReduceMean", x, axes=[1], keepdims=0)

    check(tk.build(MODEL, plugins=[centre(composed=composed)], device=device, shapes=SHAPES), 1e-5)
    with pytest.raises(tk.InputError, match="can't be checked"):
        tk.check_plugin(centre(composed=composed), random_array(2, 3), attributes={"gain": 1}, device=device)

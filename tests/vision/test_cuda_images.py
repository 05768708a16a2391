"""Images on their way to the GPU: on the driver's double, and on a real one."""

import gc

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime.cuda.host_outputs import HostOutputs
from tests.runtime.gpu_arrays import DlpackArray, InterfaceArray, Uploaded
from tests.vision.doubles import engine_on_double
from tests.vision.pictures import expected_levels, levels_engine, noise, worst_difference


def on_host(outputs):
    outputs["y"] = outputs["y"].numpy()
    return outputs


class GpuMat(Uploaded):
    """The left part of a wider image."""

    def __init__(self, wide, width):
        super().__init__(wide)
        self.step, self.size = wide.strides[0], lambda: (width, len(wide))

    def cudaPtr(self):
        return self.address

    def channels(self):
        return 3

    def depth(self):
        return 0


def test_host_images_of_every_size_arrive_whole(engine):
    batches = [[noise(1080, 1920, 3)], [noise(1, 1, 3)], [noise(30, 20_000 + n, 3) for n in range(3)]]
    batches += [[noise(40 + n, 31, 3), noise(900, 9000, 3)[::2, 5:-5, ::-1], noise(72, 96, 3)] for n in range(2)]
    for images in batches:
        assert worst_difference(engine.run(images), images) <= 1
    assert len(engine.time_runs(runs=2, warmup=0)["upload"]) == 2
    assert len(engine.time_kernels(batches[0], runs=1)) == 1


@pytest.mark.parametrize("all_cores_bytes", [0, 1 << 40])
def test_both_ways_to_gather_rows_give_the_picture(engine, monkeypatch, all_cores_bytes):
    monkeypatch.setattr("tensorkiln.runtime.cuda.image_upload.ALL_CORES_BYTES", all_cores_bytes)
    monkeypatch.setattr("tensorkiln.runtime.cuda.image_upload.BAND_BYTES", 1000)
    images = [noise(height, height * 4 // 3, 3) for height in (1, 9, 24, 36, 48, 72, 96, 100, 144)]
    wide = noise(144, 200, 3)
    images += [wide[::-1, 8:], wide[::2, :96, ::-1], wide[:, ::-1], np.broadcast_to(wide[:1, :96], (72, 96, 3))]
    assert worst_difference(engine.run(images), images) <= 1
    flipped = [image[..., ::-1].copy() for image in images]
    assert worst_difference(engine.run(flipped, "rgb"), images) <= 1


def test_gpu_arrays_are_read_in_place(engine):
    wide = noise(50, 70, 3)
    pitched = InterfaceArray(wide, strides=wide.strides, offset=1)
    pitched.shape = (50, 41, 3)
    cases = [(pitched, wide[:, :41]), (GpuMat(wide, 33), wide[:, :33]), (DlpackArray(wide), wide)]
    cases += [(InterfaceArray(wide[..., 0].copy(), stream=1), wide[..., 0]), (wide, wide)]
    for array, image in cases[:-1]:
        assert worst_difference(on_host(engine.run(array)), [image]) <= 1
    arrays, images = zip(*cases, strict=True)
    assert worst_difference(on_host(engine.run(arrays)), images) <= 1
    batch = noise(3, 9, 11, 3)
    assert worst_difference(on_host(engine.run(InterfaceArray(batch))), batch) <= 1
    with pytest.raises(tk.InputError, match="must be uint8"):
        engine.run(InterfaceArray(np.zeros((4, 4, 3), np.float32)))


def test_runs_that_are_queued_together_keep_their_own_images(engine):
    images = [noise(20 + n, 30, 3) for n in range(20)]
    arrays = [InterfaceArray(image, stream=1) for image in images]
    for outputs, image in zip([engine.run(array) for array in arrays], images, strict=True):
        assert worst_difference(on_host(outputs), [image]) <= 1
    with engine.context() as context:
        for pending, image in zip([context.submit(image) for image in images], images, strict=True):
            assert worst_difference(pending.result(), [image]) <= 1
    for source in (arrays, iter(arrays)):
        for outputs, image in zip(engine.map(source), images, strict=True):
            assert worst_difference(on_host(outputs), [image]) <= 1


def test_images_are_read_after_the_work_on_their_streams(double):
    with engine_on_double(double) as engine:
        for count in (1, 2, 1):
            images = [noise(24, 32, 3, seed=count + n) for n in range(count)]
            arrays = [InterfaceArray(0 * image, stream=double.new_stream()) for image in images]
            for array, image in zip(arrays, images, strict=True):
                memory = double.view(array.address, "u1", image.size)
                double.queue(array.stream, lambda memory=memory, image=image: np.copyto(memory, image.ravel()))
            outputs = engine.run(arrays)
            for array in arrays:
                double.queue(array.stream, lambda array=array: double.view(array.address, "u1", 99).fill(0))
                with array.memory.gpu:
                    double.cuStreamSynchronize(array.stream)
            assert worst_difference(on_host(outputs), images) == 0


def test_a_repeated_buffer_costs_no_copy_and_a_frame_only_its_sampled_rows(double, monkeypatch):
    sent = []
    monkeypatch.setattr(type(double), "cuMemcpyHtoDAsync", lambda d, a, b, n, s: sent.append(n) or d.copy(a, b, n, s))
    with engine_on_double(double) as engine:
        array = InterfaceArray(noise(9, 9, 3), stream=1)
        for each in (array, array, InterfaceArray(noise(9, 9, 3), stream=1)):
            engine.run(each)
        assert len(sent) == 1
        for _ in range(2):
            engine.run(noise(1080, 1920, 3))
        assert sent[1:] == [2 * 18 * 1920 * 3, sent[0], 2 * 18 * 1920 * 3]


def test_large_outputs_are_the_callers_to_keep(engine):
    batches = [noise(8, 24, 32, 3, seed=n) for n in range(12)]
    addresses = {engine.run(batch)["y"].ctypes.data for batch in batches}
    views = [engine.run(batch)["y"][1:] for batch in batches]
    assert len(addresses) == 1
    assert [view.base.flags.owndata for view in views] == [False] * 8 + [True] * 4
    engine.close()
    gc.collect()
    for view, batch in zip(views, batches, strict=True):
        np.testing.assert_array_equal(view, batch[1:].transpose(0, 3, 1, 2))


def test_outputs_are_not_overwritten_under_a_forked_child(double):
    with engine_on_double(double) as engine:
        batch = noise(8, 24, 32, 3)
        childs_view = memoryview(engine.run(batch)["y"].base)
        before = bytes(childs_view)
        HostOutputs.note_fork()
        engine.run(~batch)
        assert bytes(childs_view) == before


def test_another_buffer_of_the_same_layout_is_read(engine):
    images = [noise(20, 30, 3, seed=n) for n in range(5)]
    arrays = [InterfaceArray(image, stream=1, offset=n) for n, image in enumerate(images)]
    order = [0, 1, 2, 2, 3, 4, 0]
    for outputs, n in zip([engine.run(arrays[n]) for n in order], order, strict=True):
        assert worst_difference(on_host(outputs), [images[n]]) <= 1
    for pair in ([0, 1], [2, 1]):
        assert worst_difference(on_host(engine.run([arrays[n] for n in pair])), [images[n] for n in pair]) <= 1


@pytest.mark.gpu
def test_pytorch_images_on_a_busy_stream():
    torch = pytest.importorskip("torch")
    engine, image = levels_engine("cuda"), noise(200, 301, 3)
    source = torch.from_numpy(image).cuda().permute(2, 0, 1).contiguous()
    planar = torch.zeros_like(source)
    engine.run(planar.permute(1, 2, 0)[5:, 7:])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        planar.copy_(source)
        outputs = engine.run(planar.permute(1, 2, 0)[5:, 7:])
        planar.zero_()
        found = torch.from_dlpack(outputs["y"]).cpu().numpy()
    assert np.abs(found[0] - expected_levels(image[5:, 7:], outputs.transforms[0])).max() <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_cupy_and_jax_images(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    image = noise(200, 301, 3)
    array = pytest.importorskip(library).asarray(image)[::-1, 3:-8]
    assert worst_difference(on_host(levels_engine("cuda").run(array)), [image[::-1, 3:-8]]) <= 1

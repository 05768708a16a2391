"""Engines on Ray. Every cluster here is on loopback."""

import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from importlib.util import find_spec

import cv2
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.cluster.start import private_cluster
from tests.conftest import ROOT
from tests.support import make_model, random_array

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="needs the extra `ray`")]


def coloured(channel):
    return cv2.imencode(".png", np.full((9, 12, 3), np.eye(3)[channel] * 200, np.uint8))[1].tobytes()


@pytest.fixture
def classifier(tmp_path):
    """An engine file whose best class is the brightest channel."""
    model = make_model("g (float[N,3,8,8] x) => (float[N,3] y) { y = ReduceMean<keepdims=0>(x, axes) }", axes=[2, 3])
    tk.build(model, device="cpu", preprocess=tk.ImageInput("bgr", resize="stretch")).save(tmp_path / "m.engine")
    return tmp_path / "m.engine"


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(30):
        (tmp_path / "photos" / f"{number:02} ö.png").write_bytes(coloured(number % 3))
    return tmp_path / "photos"


@pytest.fixture(scope="module")
def two_nodes():
    from ray.cluster_utils import Cluster

    with private_cluster():
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(include_dashboard=False, resources={"TPU": 0})
            with tk.start_ray(cluster.address):
                yield cluster
        finally:
            cluster.shutdown()


def traced(command, log):
    """Where strace is installed, it writes every address that `command` and its children use to `log`."""
    tracer = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", log, "-e", "trace=bind,listen,connect,sendto,sendmmsg"]
    return [*tracer, *command] if shutil.which("strace") else command


def expect_only_loopback(log):
    if not log.exists():
        pytest.skip("passed, but seeing that nothing left the machine needs strace")
    lines = [line for line in log.read_text().splitlines() if "AF_INET" in line]
    assert len(lines) > 10
    assert [line for line in lines if not re.search(r'"(::ffff:)?127\.0\.0\.1"|"::1"', line)] == []
    assert [line for line in lines if re.search(r"htons\((53|80|443|9090)\)", line)] == []


def descendants(pid=None):
    import psutil

    return psutil.Process(pid).children(recursive=True)


def own_actors(title):
    """Each with the process id of its node."""
    for process in descendants():
        with contextlib.suppress(sys.modules["psutil"].NoSuchProcess):
            if re.search(title, " ".join(process.cmdline())):
                yield process, process.ppid()


def test_the_command_starts_ray_and_nothing_leaves_the_machine(classifier, photos, tmp_path):
    from pyarrow import parquet

    (photos / "broken.jpg").write_bytes(b"no image")
    command = [sys.executable, "-m", "tensorkiln", "run", classifier, "photos", "--ray", "-o", "out.parquet"]
    done = subprocess.run(traced(command, tmp_path / "log"), cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert (done.returncode, done.stdout) == (1, "") and "1 of 31 files failed" in done.stderr, done.stderr
    assert "broken.jpg" in done.stderr
    table = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["source/file"] == [f"photos/{number:02} ö.png" for number in range(30)]
    assert np.argmax(table["y"], -1).ravel().tolist() == [0, 1, 2] * 10
    expect_only_loopback(tmp_path / "log")


def test_the_serve_example_batches_requests_and_listens_on_loopback(classifier, tmp_path):
    pytest.importorskip("ray.serve")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(body):
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("POST", "/", body)
        response = connection.getresponse()
        return response.status, json.load(response)

    command = [sys.executable, ROOT / "examples/serve.py", classifier, "--port", str(port)]
    with subprocess.Popen(traced(command, tmp_path / "log"), stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any(line.startswith("Serving") for line in server.stdout)
            with ThreadPoolExecutor(32) as pool:
                broken, *answers = pool.map(post, [b"no image", *(coloured(n % 3) for n in range(120))])
            sockets = (each for process in descendants(server.pid) for each in process.net_connections())
            listening = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
        finally:
            for process in [server] if server.args == command else descendants(server.pid)[:1]:  # below strace
                process.send_signal(signal.SIGINT)
    assert broken[0] == 400 and [answer["class"] for _, answer in answers] == [0, 1, 2] * 40
    assert max(answer["batch"] for _, answer in answers) > 1
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    expect_only_loopback(tmp_path / "log")


def test_each_photo_gives_one_result_although_a_worker_is_killed(two_nodes, data):
    preprocess = tk.ImageInput("bgr", resize="crop", scale=1, mean=(104, 117, 123))
    engine = tk.build(data / "onnx/squeezenet_fp16.onnx", device="cpu", preprocess=preprocess)
    files, results, nodes = tk.image_files(data / "images/imagenet"), [], set()
    for result in tk.map_on_ray(engine, files):
        results.append(result)
        if len(results) % 50 == 0:
            nodes |= {node for _, node in own_actors("MapWorker")}
        if len(results) == 100:
            next(own_actors("MapWorker.*submit"))[0].kill()  # in the midst of a task
    assert len(results) == len(files) == 1000 and len(nodes) == 2
    for found, expected in zip(results, engine.map(files), strict=True):
        np.testing.assert_array_equal(found["softmaxout_1"], expected["softmaxout_1"])
        assert list(found.transforms) == list(expected.transforms)


def test_a_dataset_keeps_its_other_columns(two_nodes):
    import ray

    table = random_array(10, 4)
    engine = tk.build(
        make_model("g (int64[N,2] ids) => (float[N,2,4] y) { y = Gather(t, ids) }", t=table), device="cpu"
    )
    dataset = ray.data.from_items([{"key": n, "tokens": np.array([n, 0])} for n in range(12)], override_num_blocks=2)
    rows = tk.map_dataset(engine, dataset, {"ids": "tokens"}, workers=1, on_error="skip").take_all()
    assert sorted(row["key"] for row in rows) == list(range(10))
    for row in rows:
        np.testing.assert_array_equal(row["y"], table[[row["key"], 0]], strict=True)
    with pytest.raises(tk.InputError, match="batch_size"):
        list(tk.map_on_ray(engine, [np.zeros((1, 2), np.int64)], workers=1, batch_size=99))


def test_a_gpu_engine_on_a_cluster_without_gpus(two_nodes):
    engine = tk.build(make_model("g (float[4] x) => (y) { y = Relu(x) }"), arch="sm_90")
    with pytest.raises(tk.DeviceError, match="cluster has none"):
        list(tk.map_on_ray(tk.load(engine.to_bytes(), lazy=True), [0]))


def test_the_command_joins_a_cluster(two_nodes, classifier, photos):
    command = [sys.executable, "-m", "tensorkiln", "run", classifier, photos, "--top-k", "1"]
    on_ray = subprocess.check_output([*command, "--ray-address", two_nodes.address], timeout=300)
    assert on_ray == subprocess.check_output(command)

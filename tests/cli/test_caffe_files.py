import json
from pathlib import Path

import numpy as np
import pytest

from tests.caffe.models import caffemodel, layer, prototxt


@pytest.mark.parametrize("model", [["m.prototxt"], ["m.caffemodel"], ["deploy.txt", "--weights", "m.caffemodel"]])
def test_caffe_files_with_a_mean_a_shape_and_an_inner_blob(cli, model):
    text = prototxt((1, 2, 1, 1), layer("Scale", top="scaled"), layer("TanH", bottom="scaled"))
    Path("m.prototxt").write_bytes(text)
    Path("deploy.txt").write_bytes(text)
    Path("m.caffemodel").write_bytes(caffemodel(scaled=[np.float32([2, 3])]))
    np.save("x.npy", np.full((3, 2, 1, 1), 10, np.float32))
    result = cli("run", *model, "x.npy", "--mean", "1,2", "--blob", "scaled", "--shape", "batch=3", "--json")
    (output,) = json.loads(result.out)["outputs"]
    assert (output["name"], np.ravel(output["values"]).tolist()) == ("scaled", [18, 24] * 3)

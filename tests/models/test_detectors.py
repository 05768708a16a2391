"""torchvision's detectors, whose sizes follow from their data, against ONNX Runtime. Small, with random weights."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import reference

torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
detection = torchvision.models.detection

pytestmark = pytest.mark.slow

SIZES = {"min_size": 64, "max_size": 96}
TWO_STAGES = {"rpn_pre_nms_top_n_test": 30, "rpn_post_nms_top_n_test": 12, "box_detections_per_img": 5, **SIZES}
ONE_STAGE = {"topk_candidates": 20, "detections_per_img": 5, "score_thresh": 0.01, **SIZES}


def backbone(**options):
    return detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None, **options)


def pyramid():
    coarser = torchvision.ops.feature_pyramid_network.LastLevelP6P7(256, 256)
    return backbone(returned_layers=[2, 3, 4], extra_blocks=coarser)


DETECTORS = {
    "faster_rcnn": lambda: detection.FasterRCNN(backbone(), 3, **TWO_STAGES),
    "mask_rcnn": lambda: detection.MaskRCNN(backbone(), 3, **TWO_STAGES),
    "keypoint_rcnn": lambda: detection.KeypointRCNN(backbone(), 2, num_keypoints=3, **TWO_STAGES),
    "retinanet": lambda: detection.RetinaNet(pyramid(), 3, **ONE_STAGE),
    "fcos": lambda: detection.FCOS(pyramid(), 3, **ONE_STAGE),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DETECTORS)
def test_one_engine_serves_image_sizes_that_the_export_never_saw(name, device, tmp_path):
    torch.manual_seed(0)
    path, options = tmp_path / "model.onnx", {"input_names": ["x"], "dynamic_axes": {"x": {1: "H", 2: "W"}}}
    torch.onnx.export(
        DETECTORS[name]().eval(), ([torch.rand(3, 64, 80)],), path, dynamo=False, opset_version=17, **options
    )
    engine = tk.build(path, device=device, shapes=dict.fromkeys("HW", tk.Range(48, 64, 100)), effort=0)
    for shape in (3, 70, 55), (3, 48, 100):
        inputs = {"x": np.random.default_rng(1).random(shape, np.float32)}
        outputs = engine.run(inputs)
        for key, expected in reference(path, inputs).items():
            assert expected.size > 0
            np.testing.assert_allclose(outputs[key], expected, rtol=1e-3, atol=1e-3, err_msg=key, strict=True)

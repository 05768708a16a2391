"""The fields of Caffe's files that we know, as protobuf messages.

A field is written `name:type`, with `*` after the type if it repeats, then `=default`, then `@number`. A type like
`A|B` is an enumeration. Text files go by names, and binary ones by numbers. Caffe's forks disagree about the numbers
of layer parameters, so only names and weights are taken from binary files.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_WINDOW = "pad_h:uint32 pad_w:uint32 kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32"
_FILLERS = "weight_filler:Filler bias_filler:Filler"
_ENGINE = "engine:DEFAULT|CAFFE|CUDNN"
_AFFINE = "scale:float=1 shift:float"

# Each is a layer's field `<name>_param`.
_PARAMETERS = {
    "argmax": "out_max_val:bool top_k:uint32=1 axis:int32",
    "batch_norm": "use_global_stats:bool=true eps:float=1e-5 moving_average_fraction:float",
    "bias": "axis:int32=1 num_axes:int32=1 filler:Filler",
    "clip": "min:float max:float",
    "concat": "axis:int32=1 concat_dim:uint32",
    "convolution": "num_output:uint32 bias_term:bool=true pad:uint32* kernel_size:uint32* stride:uint32* "
    f"dilation:uint32* group:uint32=1 force_nd_im2col:bool {_WINDOW} {_FILLERS} {_ENGINE}",
    "crop": "axis:int32=2 offset:uint32*",
    "detection_output": "num_classes:uint32 share_location:bool=true background_label_id:int32 nms_param:Nms "
    "code_type:CORNER|CENTER_SIZE|CORNER_SIZE variance_encoded_in_target:bool keep_top_k:int32=-1 clip:bool "
    "confidence_threshold:float=-inf save_output_param:SaveOutput visualize:bool visualize_threshold:float",
    "dropout": "dropout_ratio:float",
    "eltwise": "operation:SUM|PROD|MAX coeff:float* stable_prod_grad:bool",
    "elu": "alpha:float=1",
    "exp": f"base:float=-1 {_AFFINE}",
    "flatten": "axis:int32=1 end_axis:int32=-1",
    "inner_product": f"num_output:uint32 bias_term:bool=true axis:int32=1 transpose:bool {_FILLERS}",
    "input": "shape:Shape*",
    "log": f"base:float=-1 {_AFFINE}",
    "lrn": "local_size:uint32=5 alpha:float=1 beta:float=0.75 k:float=1 "
    f"norm_region:ACROSS_CHANNELS|WITHIN_CHANNEL {_ENGINE}",
    "mvn": "normalize_variance:bool=true across_channels:bool eps:float=1e-9",
    "norm": "across_spatial:bool=true channel_shared:bool=true eps:float=1e-10 scale_filler:Filler",
    "permute": "order:uint32*",
    "pooling": "pool:MAX|AVE pad:uint32 kernel_size:uint32 stride:uint32=1 global_pooling:bool "
    f"round_mode:CEIL|FLOOR ceil_mode:bool=true {_WINDOW} {_ENGINE}",
    "power": f"power:float=1 {_AFFINE}",
    "prelu": "channel_shared:bool filler:Filler",
    "prior_box": "min_size:float* max_size:float* aspect_ratio:float* flip:bool=true clip:bool variance:float* "
    "img_size:uint32 img_h:uint32 img_w:uint32 step:float step_h:float step_w:float offset:float=0.5",
    "reduction": "operation:SUM|ASUM|SUMSQ|MEAN axis:int32 coeff:float=1",
    "relu": f"negative_slope:float {_ENGINE}",
    "reshape": "shape:Shape axis:int32 num_axes:int32=-1",
    "scale": "axis:int32=1 num_axes:int32=1 bias_term:bool filler:Filler bias_filler:Filler",
    "sigmoid": _ENGINE,
    "slice": "axis:int32=1 slice_point:uint32* slice_dim:uint32",
    "softmax": f"axis:int32=1 {_ENGINE}",
    "swish": "beta:float=1",
    "tanh": _ENGINE,
    "threshold": "threshold:float",
    "tile": "axis:int32=1 tiles:int32",
}

_LAYER = "name:string bottom:string* top:string* include:Rule* exclude:Rule* loss_weight:float* " + " ".join(
    f"{name}_param:{name.title()}Parameter" for name in _PARAMETERS
)
_OLD_TYPES = (
    "NONE|ABSVAL|ACCURACY|ARGMAX|BNLL|CONCAT|CONTRASTIVE_LOSS|CONVOLUTION|DATA|DECONVOLUTION|DROPOUT|DUMMY_DATA|"
    "EUCLIDEAN_LOSS|ELTWISE|EXP|FLATTEN|HDF5_DATA|HDF5_OUTPUT|HINGE_LOSS|IM2COL|IMAGE_DATA|INFOGAIN_LOSS|"
    "INNER_PRODUCT|LRN|MEMORY_DATA|MULTINOMIAL_LOGISTIC_LOSS|MVN|POOLING|POWER|RELU|SIGMOID|"
    "SIGMOID_CROSS_ENTROPY_LOSS|SILENCE|SOFTMAX|SOFTMAX_LOSS|SPLIT|SLICE|TANH|WINDOW_DATA|THRESHOLD"
)

_MESSAGES = {
    **{f"{name.title()}Parameter": fields for name, fields in _PARAMETERS.items()},
    "Net": "name:string input:string* input_shape:Shape* input_dim:int32* state:State layer:Layer* layers:OldLayer* "
    "force_backward:bool debug_info:bool",
    "Layer": f"{_LAYER} type:string param:Learning* propagate_down:bool* phase:TEST|TRAIN",
    "OldLayer": f"{_LAYER} type:{_OLD_TYPES} param:string* blobs_lr:float* weight_decay:float*",
    "State": "phase:TEST|TRAIN level:int32 stage:string*",
    "Rule": "phase:TEST|TRAIN min_level:int32 max_level:int32 stage:string* not_stage:string*",
    "Nms": "nms_threshold:float=0.3 top_k:int32=-1 eta:float=1",
    "Shape": "dim:int64*@1",
    # These matter only to training and to reports.
    "Filler": "type:string value:float min:float max:float mean:float std:float sparse:int32 "
    "variance_norm:FAN_IN|FAN_OUT|AVERAGE",
    "Learning": "name:string lr_mult:float decay_mult:float share_mode:STRICT|PERMISSIVE",
    "SaveOutput": "output_directory:string output_name_prefix:string output_format:string label_map_file:string "
    "name_size_file:string num_test_image:uint32",
    # Packed numbers are encoded as bytes are, and NumPy reads bytes without a Python object for each number.
    "Blob": "num:int32@1 channels:int32@2 height:int32@3 width:int32@4 data:bytes*@5 shape:Shape@7 "
    "double_data:bytes*@8",
    "Weights": "layers:OldLayerWeights*@2 layer:LayerWeights*@100",
    "LayerWeights": "name:bytes@1 blobs:Blob*@7",
    "OldLayerWeights": "name:bytes@4 blobs:Blob*@6",
}

_FIELD = re.compile(r"(?P<name>\w+):(?P<type>[\w|]+)(?P<repeats>\*?)(?:=(?P<default>[^@ ]+))?(?:@(?P<number>\d+))?")


def new_message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"caffe.{name}"))()


def enum_name(message: Any, field: str) -> str:
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name


@functools.cache
def _pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for position, match in enumerate(_FIELD.finditer(fields), start=1):
            _add_field(message, position, match)
    # A pool of our own can't clash with Caffe's real schema, which the user's program may have imported.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _add_field(message: Any, position: int, match: re.Match[str]) -> None:
    field = message.field.add(name=match["name"], number=int(match["number"] or position))
    field.label = field.LABEL_REPEATED if match["repeats"] else field.LABEL_OPTIONAL
    if match["default"]:
        field.default_value = match["default"]
    if "|" in match["type"]:
        choices = message.enum_type.add(name=field.name.title())
        for number, choice in enumerate(match["type"].split("|")):
            choices.value.add(name=choice, number=number)
        field.type, field.type_name = field.TYPE_ENUM, f".caffe.{message.name}.{choices.name}"
    elif match["type"] in _MESSAGES:
        field.type, field.type_name = field.TYPE_MESSAGE, f".caffe.{match['type']}"
    else:
        field.type = getattr(field, f"TYPE_{match['type'].upper()}")

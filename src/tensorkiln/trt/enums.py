"""TensorRT's enumerations, in the order of its version 10, so that they have its numbers."""

from __future__ import annotations

import functools
from enum import Enum
from typing import Any

import tensorkiln as tk


@functools.total_ordering
class Choice(Enum):
    """Converts to an int, as in `1 << int(flag)`, but equals none and is never false."""

    def __index__(self) -> int:
        return int(self.value)

    def __lt__(self, other: Choice) -> bool:
        """Loggers compare severities."""
        return int(self) < int(other)

    @property
    def bit(self) -> int:
        return 1 << self.value


def _choices(name: str, members: str, **aliases: str) -> Any:
    numbers = {member: number for number, member in enumerate(members.split())}
    numbers |= {alias: numbers[member] for alias, member in aliases.items()}
    return Choice(name, numbers, module=__name__)  # type: ignore[call-arg]


def choose(kind: Any, value: Any) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise tk.InputError(f"Expected a trt.{kind.__name__}, but got {value!r}.") from None


Severity = _choices("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")
ErrorCode = _choices(
    "ErrorCode",
    "SUCCESS INTERNAL_ERROR MEM_ALLOC_FAILED MODEL_DESERIALIZE_FAILED INVALID_VALUE INVALID_GRAPH INVALID_NODE "
    "UNSUPPORTED_GRAPH UNSUPPORTED_NODE",
)
OnnxParserFlag = _choices("OnnxParserFlag", "NATIVE_INSTANCENORM")

# Building
BuilderFlag = _choices(
    "BuilderFlag",
    "FP16 INT8 DEBUG GPU_FALLBACK REFIT DISABLE_TIMING_CACHE TF32 SPARSE_WEIGHTS SAFETY_SCOPE "
    "OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS DIRECT_IO REJECT_EMPTY_ALGORITHMS VERSION_COMPATIBLE "
    "EXCLUDE_LEAN_RUNTIME FP8 ERROR_ON_TIMING_CACHE_MISS BF16 DISABLE_COMPILATION_CACHE STRIP_PLAN REFIT_IDENTICAL "
    "WEIGHT_STREAMING INT4 REFIT_INDIVIDUAL STRICT_NANS MONITOR_MEMORY FP4 EDITABLE_TIMING_CACHE STRICT_TYPES "
    "ENABLE_TACTIC_HEURISTIC",
)
NetworkDefinitionCreationFlag = _choices(
    "NetworkDefinitionCreationFlag", "EXPLICIT_BATCH STRONGLY_TYPED EXPLICIT_PRECISION"
)
MemoryPoolType = _choices(
    "MemoryPoolType", "WORKSPACE DLA_MANAGED_SRAM DLA_LOCAL_DRAM DLA_GLOBAL_DRAM TACTIC_DRAM TACTIC_SHARED_MEMORY"
)
DeviceType = _choices("DeviceType", "GPU DLA")
EngineCapability = _choices("EngineCapability", "STANDARD SAFETY DLA_STANDALONE", DEFAULT="STANDARD")
HardwareCompatibilityLevel = _choices("HardwareCompatibilityLevel", "NONE AMPERE_PLUS")
RuntimePlatform = _choices("RuntimePlatform", "SAME_AS_BUILD WINDOWS_AMD64")
ProfilingVerbosity = _choices("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED", VERBOSE="DETAILED")
TacticSource = _choices("TacticSource", "CUBLAS CUBLAS_LT CUDNN EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS")
TilingOptimizationLevel = _choices("TilingOptimizationLevel", "NONE FAST MODERATE FULL")
PreviewFeature = _choices(
    "PreviewFeature",
    "PROFILE_SHARING_0806 ALIASED_PLUGIN_IO_10_03 FASTER_DYNAMIC_SHAPES_0805 "
    "DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805",
)
QuantizationFlag = _choices("QuantizationFlag", "CALIBRATE_BEFORE_FUSION")
CalibrationAlgoType = _choices(
    "CalibrationAlgoType", "LEGACY_CALIBRATION ENTROPY_CALIBRATION ENTROPY_CALIBRATION_2 MINMAX_CALIBRATION"
)
PluginFieldType = _choices("PluginFieldType", "FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 CHAR DIMS UNKNOWN BF16 INT64")

# Running
TensorIOMode = _choices("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = _choices("TensorLocation", "DEVICE HOST")
TensorFormat = _choices(
    "TensorFormat", "LINEAR CHW2 HWC8 CHW4 CHW16 CHW32 DHWC8 CDHW32 HWC DLA_LINEAR DLA_HWC4 HWC16 DHWC"
)
ExecutionContextAllocationStrategy = _choices(
    "ExecutionContextAllocationStrategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED"
)
LayerInformationFormat = _choices("LayerInformationFormat", "ONELINE JSON")

# Layers
LayerType = _choices(
    "LayerType",
    "CONVOLUTION CAST ACTIVATION POOLING LRN SCALE SOFTMAX DECONVOLUTION CONCATENATION ELEMENTWISE PLUGIN UNARY "
    "PADDING SHUFFLE REDUCE TOPK GATHER MATRIX_MULTIPLY RAGGED_SOFTMAX CONSTANT IDENTITY PLUGIN_V2 SLICE SHAPE "
    "PARAMETRIC_RELU RESIZE TRIP_LIMIT RECURRENCE ITERATOR LOOP_OUTPUT SELECT FILL QUANTIZE DEQUANTIZE CONDITION "
    "CONDITIONAL_INPUT CONDITIONAL_OUTPUT SCATTER EINSUM ASSERTION ONE_HOT NON_ZERO GRID_SAMPLE NMS REVERSE_SEQUENCE "
    "NORMALIZATION PLUGIN_V3 SQUEEZE UNSQUEEZE CUMULATIVE DYNAMIC_QUANTIZE FULLY_CONNECTED",
)
ActivationType = _choices(
    "ActivationType",
    "RELU SIGMOID TANH LEAKY_RELU ELU SELU SOFTSIGN SOFTPLUS CLIP HARD_SIGMOID SCALED_TANH THRESHOLDED_RELU GELU_ERF "
    "GELU_TANH",
)
ElementWiseOperation = _choices(
    "ElementWiseOperation", "SUM PROD MAX MIN SUB DIV POW FLOOR_DIV AND OR XOR EQUAL GREATER LESS"
)
UnaryOperation = _choices(
    "UnaryOperation",
    "EXP LOG SQRT RECIP ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL FLOOR ERF NOT SIGN ROUND "
    "ISINF ISNAN",
)
ReduceOperation = _choices("ReduceOperation", "SUM PROD MAX MIN AVG")
TopKOperation = _choices("TopKOperation", "MAX MIN")
MatrixOperation = _choices("MatrixOperation", "NONE TRANSPOSE VECTOR")
ScaleMode = _choices("ScaleMode", "UNIFORM CHANNEL ELEMENTWISE")
PoolingType = _choices("PoolingType", "MAX AVERAGE MAX_AVERAGE_BLEND")
PaddingMode = _choices("PaddingMode", "EXPLICIT_ROUND_DOWN EXPLICIT_ROUND_UP SAME_UPPER SAME_LOWER")
GatherMode = _choices("GatherMode", "DEFAULT ELEMENT ND")
SampleMode = SliceMode = _choices("SampleMode", "STRICT_BOUNDS WRAP CLAMP FILL REFLECT", DEFAULT="STRICT_BOUNDS")
InterpolationMode = ResizeMode = _choices("InterpolationMode", "NEAREST LINEAR CUBIC")
ResizeCoordinateTransformation = _choices("ResizeCoordinateTransformation", "ALIGN_CORNERS ASYMMETRIC HALF_PIXEL")
ResizeSelector = _choices("ResizeSelector", "FORMULA UPPER")
ResizeRoundMode = _choices("ResizeRoundMode", "HALF_UP HALF_DOWN FLOOR CEIL")

__all__ = [name for name, value in list(globals().items()) if isinstance(value, type) and value.__base__ is Choice]

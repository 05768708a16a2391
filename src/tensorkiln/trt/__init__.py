"""TensorRT's Python API, over TensorKiln's: `import tensorkiln.trt as trt`. See docs/from-tensorrt.md."""

import sys
from typing import Any

import tensorkiln as tk
from tensorkiln.trt.base import unsupported
from tensorkiln.trt.buffers import Buffers, HostDevicePair
from tensorkiln.trt.builder import Builder
from tensorkiln.trt.calibrators import (
    IInt8Calibrator,
    IInt8EntropyCalibrator,
    IInt8EntropyCalibrator2,
    IInt8LegacyCalibrator,
    IInt8MinMaxCalibrator,
)
from tensorkiln.trt.config import IBuilderConfig, IProgressMonitor
from tensorkiln.trt.engine import EngineInspector, ICudaEngine
from tensorkiln.trt.enums import *
from tensorkiln.trt.execution import IExecutionContext, IOutputAllocator
from tensorkiln.trt.layers.layer import ILayer
from tensorkiln.trt.layers.pointwise import (
    IActivationLayer,
    ICastLayer,
    IDequantizeLayer,
    IElementWiseLayer,
    IIdentityLayer,
    IParametricReLULayer,
    IQuantizeLayer,
    IScaleLayer,
    ISelectLayer,
    IUnaryLayer,
)
from tensorkiln.trt.layers.reductions import (
    IEinsumLayer,
    IFullyConnectedLayer,
    IMatrixMultiplyLayer,
    INormalizationLayer,
    IReduceLayer,
    ISoftMaxLayer,
    ITopKLayer,
)
from tensorkiln.trt.layers.views import (
    IConcatenationLayer,
    IConstantLayer,
    IGatherLayer,
    IResizeLayer,
    IShapeLayer,
    IShuffleLayer,
    ISliceLayer,
    ISqueezeLayer,
    IUnsqueezeLayer,
)
from tensorkiln.trt.layers.windows import (
    IConvolutionLayer,
    IDeconvolutionLayer,
    ILRNLayer,
    IPaddingLayer,
    IPoolingLayer,
)
from tensorkiln.trt.logger import ILogger, Logger
from tensorkiln.trt.network import INetworkDefinition
from tensorkiln.trt.parsers import CaffeParser, IBlobNameToTensor, OnnxParser, ParserError, shutdown_protobuf_library
from tensorkiln.trt.plugins import (
    IPluginCreator,
    IPluginRegistry,
    IPluginV2,
    IPluginV2Layer,
    PluginField,
    PluginFieldCollection,
    get_plugin_registry,
    init_libnvinfer_plugins,
)
from tensorkiln.trt.profile import IOptimizationProfile
from tensorkiln.trt.runtime import IStreamReader, Runtime
from tensorkiln.trt.tensor import ITensor
from tensorkiln.trt.timing_cache import ITimingCache
from tensorkiln.trt.values import (
    DataType,
    Dims,
    Dims2,
    Dims3,
    Dims4,
    DimsHW,
    IHostMemory,
    Permutation,
    Weights,
    nptype,
    volume,
)

# The release of TensorRT whose API this follows. Libraries choose their calls by it.
__version__ = "10.8.0"

float32, float16, int8, int32, bool, uint8, fp8, bfloat16, int64 = DataType
tensorrt = sys.modules[__name__]  # TensorRT's classes print as tensorrt.tensorrt.X, and annotations copy that
IPluginV2Ext = IPluginV2DynamicExt = IPluginV3 = IPluginV2
IPluginCreatorV3One = IPluginCreator


def alias_as_tensorrt() -> None:
    """Make `import tensorrt` give this module from now on, in this process."""
    if sys.modules.setdefault("tensorrt", sys.modules[__name__]) is not sys.modules[__name__]:
        raise tk.InputError(
            "NVIDIA's tensorrt is already imported. Call alias_as_tensorrt() before anything imports it."
        )


def __getattr__(name: str) -> Any:
    raise unsupported(f"trt.{name}")

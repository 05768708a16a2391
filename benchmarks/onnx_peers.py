"""Peers that start from our ONNX file, where they are installed: TensorRT, and ONNX Runtime's CUDA provider."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor

from benchmarks.peers import Call, NotApplicable, Replay

Buffers = dict[str, Tensor]


def half_model(path: Path) -> bytes:
    """The model in FP16 throughout, its inputs and outputs too."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(onnx.load(path), op_block_list=[]).SerializeToString()


def tensorrt(path: Path, inputs: Buffers, outputs: Buffers) -> Call:
    if importlib.util.find_spec("tensorrt") is None:
        raise NotApplicable("not installed")
    import tensorrt as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(half_model(path)):
        raise RuntimeError(f"TensorRT could not read the model: {parser.get_error(0)}")
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    if plan is None:
        raise RuntimeError("TensorRT could not build the model")
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    for name, tensor in (inputs | outputs).items():
        context.set_tensor_address(name, tensor.data_ptr())

    def call(_owners: object = (logger, runtime, engine, inputs)) -> Buffers:
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT could not run the model")
        return outputs

    return Replay(call)


def onnx_runtime(path: Path, inputs: Buffers, outputs: Buffers) -> Call:
    import onnxruntime

    provider = "CUDAExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise NotApplicable("its CUDA provider is not installed")
    settings = {"enable_cuda_graph": "1", "prefer_nhwc": "1"}
    session = onnxruntime.InferenceSession(half_model(path), providers=[(provider, settings)])
    if provider not in session.get_providers():
        raise RuntimeError("ONNX Runtime could not start its CUDA provider")
    binding = session.io_binding()
    for bind, buffers in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in buffers.items():
            dtype = np.float16 if tensor.is_floating_point() else np.int64
            bind(name, tensor.device.type, 0, dtype, tuple(tensor.shape), tensor.data_ptr())
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    torch.cuda.synchronize()  # its stream does not wait for PyTorch's

    def call(_owners: object = inputs) -> Buffers:
        session.run_with_iobinding(binding, options)
        return outputs

    return call

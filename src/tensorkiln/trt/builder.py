"""The builder: a network and a config become a call of `tk.build`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import tensorkiln as tk
from tensorkiln.trt.base import Only, Strict
from tensorkiln.trt.calibrators import Inputs, build_calibrated
from tensorkiln.trt.config import IBuilderConfig, IProgressMonitor
from tensorkiln.trt.engine import METADATA_KEY, ICudaEngine
from tensorkiln.trt.enums import BuilderFlag, DeviceType, MemoryPoolType, NetworkDefinitionCreationFlag
from tensorkiln.trt.logger import ILogger, reporting_to
from tensorkiln.trt.network import INetworkDefinition
from tensorkiln.trt.plugins import get_plugin_registry, plugins_for_unknown_operators
from tensorkiln.trt.profile import IOptimizationProfile
from tensorkiln.trt.runtime import OWN_MEMORY, OWN_REPORTS
from tensorkiln.trt.translation import BATCH, Translation
from tensorkiln.trt.values import IHostMemory

_EFFORTS = (0, 1, 1, 2, 3, 3)  # by optimization level
_NO_DLA = "DLA can be reached only through NVIDIA's own library"


class Builder(Strict):
    """`device` is that of `tk.build`: by default the current GPU, or the CPU if there is no GPU at all."""

    platform_has_tf32 = platform_has_fast_fp16 = platform_has_fast_int8 = Only(True, "")
    num_DLA_cores = max_DLA_batch_size = Only(0, _NO_DLA)
    gpu_allocator = Only(None, OWN_MEMORY)
    error_recorder = Only(None, OWN_REPORTS)
    max_threads = 1
    get_plugin_registry = staticmethod(get_plugin_registry)

    def __init__(self, logger: ILogger, *, device: str | None = None) -> None:
        self._logger, self._device = logger, device
        self._max_batch_size: int | None = None

    logger = property(lambda self: self._logger)

    @property
    def max_batch_size(self) -> int:
        return 1 if self._max_batch_size is None else self._max_batch_size

    @max_batch_size.setter
    def max_batch_size(self, size: int) -> None:
        self._max_batch_size = size

    def reset(self) -> None:
        self._max_batch_size = None

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        if not isinstance(flags, int) or flags >> len(NetworkDefinitionCreationFlag):
            raise tk.InputError(f"Expected flags made of 1 << int(trt.NetworkDefinitionCreationFlag.X), not {flags!r}.")
        return INetworkDefinition(self, flags)

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self._logger)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def build_engine(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine | None:
        """None if it fails, and the logger is told why."""
        with reporting_to(self._logger):
            return ICudaEngine(self._build(network, config), self._logger)
        return None

    build_engine_with_config = build_engine

    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory | None:
        with reporting_to(self._logger), self._build(network, config) as engine:
            return IHostMemory(engine.to_bytes())
        return None

    def _build(self, network: INetworkDefinition, config: IBuilderConfig) -> tk.Engine:
        self._check_devices(config)
        device = tk.resolve_device(self._device)
        translation = Translation(network, is_draft=False)
        translation.finish()
        options: dict[str, Any] = {
            "precision": _precision(network, config, translation.net),
            "shapes": [profile._ranges() for profile in config._profiles] or None,
            "layer_precisions": translation.precisions(),
            "plugins": plugins_for_unknown_operators(),
            "workspace_bytes": config._pools.get(MemoryPoolType.WORKSPACE),
            "effort": _effort(config.builder_optimization_level),
        }
        if translation.lead:  # TensorRT tunes for the largest batch
            options["shapes"] = {BATCH: tk.Range(1, self.max_batch_size, self.max_batch_size)}
        with contextlib.ExitStack() as stack:
            if config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE):
                options["timing_cache"] = None
            elif config._timing_cache is not None:
                options["timing_cache"] = stack.enter_context(config._timing_cache._as_file())
            if config.progress_monitor is not None:
                options["progress"] = _progress_to(config.progress_monitor, stack)

            def build(calibration: tk.Calibration | None) -> tk.Engine:
                return tk.build(translation.net, device=device, calibration=calibration, **options)

            if options["precision"] == "int8" and not translation.net.is_quantized:
                engine = _build_in_int8(build, network, config, translation, device)
            else:
                self._warn_of_unused_ranges(network, config)
                engine = build(None)
        engine.metadata[METADATA_KEY] = {"implicit_batch": bool(translation.lead)}
        self._logger.log(ILogger.INFO, f"Built an engine for {engine.device}, in {engine.precision}.")
        return engine

    def _warn_of_unused_ranges(self, network: INetworkDefinition, config: IBuilderConfig) -> None:
        if config.int8_calibrator is not None or any(x.dynamic_range for x in network._tensors()):
            why = "the network has its own scales" if config.get_flag(BuilderFlag.INT8) else "BuilderFlag.INT8 is off"
            self._logger.log(ILogger.WARNING, f"Calibrators and dynamic ranges have no effect, since {why}.")

    def _check_devices(self, config: IBuilderConfig) -> None:
        if DeviceType.DLA not in (config.default_device_type, *config._device_types.values()):
            return
        if not config.get_flag(BuilderFlag.GPU_FALLBACK):
            raise tk.DeviceError(f"{_NO_DLA}. Set BuilderFlag.GPU_FALLBACK to let the GPU run the whole network.")
        self._logger.log(ILogger.WARNING, f"{_NO_DLA}, so the GPU runs the whole network.")


def _precision(network: INetworkDefinition, config: IBuilderConfig, net: tk.Network) -> str | None:
    """The flags allow precisions, and the narrowest is taken."""
    allowed = [name.lower() for name in ("FP8", "INT8", "FP16", "BF16") if config.get_flag(BuilderFlag[name])]
    if allowed and network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED):
        raise tk.InputError(
            f"A strongly typed network keeps its types, so BuilderFlag.{allowed[0].upper()} can't apply."
        )
    if "fp8" in allowed and not net.is_quantized:  # TensorRT calibrates only INT8
        allowed.remove("fp8")
        if not allowed:
            raise tk.InputError("BuilderFlag.FP8 needs a network with quantize layers. tk.quantize can add them.")
    if allowed:
        return allowed[0]
    return "tf32" if config.get_flag(BuilderFlag.TF32) and not net.has_16_bit_floats else None


def _effort(level: int) -> int:
    if level not in range(len(_EFFORTS)):
        raise tk.InputError(f"Expected builder_optimization_level from 0 to 5, but got {level!r}.")
    return _EFFORTS[level]


def _build_in_int8(
    build: Callable[[tk.Calibration], tk.Engine],
    network: INetworkDefinition,
    config: IBuilderConfig,
    translation: Translation,
    device: str,
) -> tk.Engine:
    ranges, calibrator = translation.ranges() or None, config.int8_calibrator
    if calibrator is not None:
        inputs = _calibration_inputs(network, config, translation)
        return build_calibrated(build, calibrator, inputs, ranges, device, is_parsed=network._parsed is not None)
    if ranges is None:
        raise tk.InputError("BuilderFlag.INT8 needs config.int8_calibrator, dynamic ranges, or quantize layers.")
    return build(tk.Calibration(ranges=ranges))


def _calibration_inputs(network: INetworkDefinition, config: IBuilderConfig, translation: Translation) -> Inputs:
    profiles = [each for each in (config.get_calibration_profile(), *config._profiles) if each is not None]
    inputs: dict[str, Any] = {}
    for tensor in network._inputs:
        shape = next((ranged[1] for profile in profiles if (ranged := profile.get_shape(tensor.name))), tensor.shape)
        if -1 in shape:
            raise tk.InputError(f"Input '{tensor.name}' has the shape {shape}, so calibration needs a profile for it.")
        batch = [config.int8_calibrator.get_batch_size()] if translation.lead else []
        inputs[tensor.name] = (*batch, *shape), translation.tensor(tensor).dtype
    return inputs


def _progress_to(monitor: IProgressMonitor, stack: contextlib.ExitStack) -> Callable[[str, int, int], None]:
    started: set[str] = set()

    def report(stage: str, done: int, total: int) -> None:
        if stage not in started:
            started.add(stage)
            monitor.phase_start(stage, None, total)
            stack.callback(monitor.phase_finish, stage)
        if done and not monitor.step_complete(stage, done - 1):
            raise tk.Error("The progress monitor cancelled the build.")

    return report

"""The builder's settings. Each works, has no effect on results, or is refused."""

from __future__ import annotations

from typing import Any

import tensorkiln as tk
from tensorkiln.trt import enums
from tensorkiln.trt.base import Only, Strict
from tensorkiln.trt.enums import BuilderFlag, Choice, DeviceType, MemoryPoolType, choose
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.profile import IOptimizationProfile
from tensorkiln.trt.timing_cache import ITimingCache

_NO_REFIT = "Weights are compiled into the engine: build it again to change them."
_REFUSED_FLAGS = {
    **dict.fromkeys(("REFIT", "REFIT_IDENTICAL", "REFIT_INDIVIDUAL", "STRIP_PLAN"), _NO_REFIT),
    **dict.fromkeys(("INT4", "FP4"), "It doesn't compute in 4 bits."),
    "SAFETY_SCOPE": "It is not certified for safety.",
    "WEIGHT_STREAMING": "All weights stay on the GPU.",
    "ERROR_ON_TIMING_CACHE_MISS": "It times what the cache lacks; builder_optimization_level = 0 times nothing.",
    "EDITABLE_TIMING_CACHE": "Its tactics are not TensorRT's.",
    "STRICT_NANS": "It doesn't promise that every NaN reaches the outputs.",
}
_ALL_MEMORY = 1 << 40


class IBuilderConfig(Strict):
    int8_calibrator: Any = None
    builder_optimization_level = 3
    default_device_type = DeviceType.GPU
    DLA_core = -1
    progress_monitor: Any = None

    engine_capability = Only(enums.EngineCapability.STANDARD, "It builds for the GPU, with no safety certificate.")
    hardware_compatibility_level = Only(enums.HardwareCompatibilityLevel.NONE, "An engine is for one kind of GPU.")
    runtime_platform = Only(enums.RuntimePlatform.SAME_AS_BUILD, "GPU engines run on Linux.")
    algorithm_selector = Only(None, "Its tactics are not TensorRT's. Keep a timing cache to repeat a build.")
    plugins_to_serialize = Only([], "It loads no compiled plugins, and saves its own in the engine.")

    # These steer only TensorRT's search for tactics, or what it records.
    avg_timing_iterations = min_timing_iterations = 1
    max_aux_streams = max_num_tactics = l2_limit_for_tiling = -1
    profile_stream = quantization_flags = 0
    profiling_verbosity = enums.ProfilingVerbosity.LAYER_NAMES_ONLY
    tiling_optimization_level = enums.TilingOptimizationLevel.NONE

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger
        self._flags = BuilderFlag.TF32.bit
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._pools: dict[Choice, int] = {}
        self._device_types: dict[object, Choice] = {}
        self._previews: dict[Choice, bool] = {}
        self._tactic_sources = 0
        self._timing_cache: ITimingCache | None = None

    def reset(self) -> None:
        logger = self._logger
        vars(self).clear()
        IBuilderConfig.__init__(self, logger)

    @property
    def flags(self) -> int:
        return self._flags

    @flags.setter
    def flags(self, flags: int) -> None:
        if not isinstance(flags, int) or flags >> len(BuilderFlag):
            raise tk.InputError(f"Expected flags such as 1 << int(trt.BuilderFlag.FP16), but got {flags!r}.")
        for name, why in _REFUSED_FLAGS.items():
            if flags & BuilderFlag[name].bit:
                raise tk.InputError(f"TensorKiln refuses BuilderFlag.{name}. {why}")
        self._flags = flags

    def set_flag(self, flag: Choice) -> None:
        self.flags |= choose(BuilderFlag, flag).bit

    def clear_flag(self, flag: Choice) -> None:
        self.flags &= ~choose(BuilderFlag, flag).bit

    def get_flag(self, flag: Choice) -> bool:
        return bool(self.flags & choose(BuilderFlag, flag).bit)

    def set_memory_pool_limit(self, pool: Choice, pool_size: int) -> None:
        if choose(MemoryPoolType, pool) is MemoryPoolType.TACTIC_SHARED_MEMORY:
            raise tk.InputError(f"TensorKiln refuses {pool}. Its kernels may use all of the GPU's shared memory.")
        self._pools[MemoryPoolType(pool)] = int(pool_size)

    def get_memory_pool_limit(self, pool: Choice) -> int:
        return self._pools.get(pool, _ALL_MEMORY)

    @property
    def max_workspace_size(self) -> int:
        return self.get_memory_pool_limit(MemoryPoolType.WORKSPACE)

    @max_workspace_size.setter
    def max_workspace_size(self, nbytes: int) -> None:
        self.set_memory_pool_limit(MemoryPoolType.WORKSPACE, nbytes)

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(profile)
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = profile
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def create_timing_cache(self, serialized_timing_cache: Any) -> ITimingCache:
        return ITimingCache(bytes(serialized_timing_cache), self._logger)

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool) -> bool:
        self._timing_cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    def set_device_type(self, layer: object, device_type: Choice) -> None:
        self._device_types[layer] = choose(DeviceType, device_type)

    def get_device_type(self, layer: object) -> Choice:
        return self._device_types.get(layer, self.default_device_type)

    def is_device_type_set(self, layer: object) -> bool:
        return layer in self._device_types

    def reset_device_type(self, layer: object) -> None:
        self._device_types.pop(layer, None)

    def can_run_on_DLA(self, layer: object) -> bool:
        return False

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._tactic_sources = tactic_sources
        return True

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def set_preview_feature(self, feature: Choice, enable: bool) -> None:
        self._previews[feature] = enable

    def get_preview_feature(self, feature: Choice) -> bool:
        return self._previews.get(feature, False)

    def set_quantization_flag(self, flag: Choice) -> None:
        self.quantization_flags |= flag.bit

    def clear_quantization_flag(self, flag: Choice) -> None:
        self.quantization_flags &= ~flag.bit

    def get_quantization_flag(self, flag: Choice) -> bool:
        return bool(self.quantization_flags & flag.bit)


class IProgressMonitor:
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        pass

    def step_complete(self, phase_name: str, step: int) -> bool:
        """False cancels the build."""
        return True

    def phase_finish(self, phase_name: str) -> None:
        pass

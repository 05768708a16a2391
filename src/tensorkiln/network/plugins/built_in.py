"""TensorRT's plugins that exported models often carry."""

from __future__ import annotations

import numpy as np

from tensorkiln.network.network import Network
from tensorkiln.network.plugins.definition import plugin
from tensorkiln.network.plugins.suppression import batched_nms, efficient_nms
from tensorkiln.network.tensor import Tensor


@plugin("GroupNormalizationPlugin")
def group_norm(
    net: Network, x: Tensor, scale: Tensor, bias: Tensor, *, eps: float = 1e-5, num_groups: int = 1
) -> Tensor:
    channels = x.shape[1] if x.shape else None
    if num_groups < 1 or (isinstance(channels, int) and channels % num_groups):
        raise ValueError(f"{channels or 'the'} channels can't be split into {num_groups} groups")
    dtype = x.dtype or np.dtype(np.float32)
    groups = net.reshape(x, [0, num_groups, -1])
    y = net.op("InstanceNormalization", groups, np.ones(num_groups, dtype), np.zeros(num_groups, dtype), epsilon=eps)
    planes = net.op("Reshape", y, net.op("Shape", net.reshape(x, [0, 0, -1])))
    scale, bias = (net.reshape(net.cast(vector, dtype), [-1, 1]) for vector in (scale, bias))
    return net.op("Reshape", planes * scale + bias, net.op("Shape", x))


BUILT_IN = (efficient_nms, batched_nms, group_norm)

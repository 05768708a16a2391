"""`preprocess=`: which of a model's inputs take images."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

from tensorkiln.errors import InputError
from tensorkiln.plan.images import ImageInput, ImagePort, image_port
from tensorkiln.plan.program import TensorSpec

log = logging.getLogger(__name__)

Preprocess = ImageInput | Mapping[str, ImageInput]
# By input name. None stands for the model's only image input.
NamedOptions = tuple[tuple[str | None, ImageInput], ...]


def read_preprocess(preprocess: Preprocess | None) -> NamedOptions:
    if preprocess is None:
        return ()
    if isinstance(preprocess, ImageInput):
        return ((None, preprocess),)
    if not isinstance(preprocess, Mapping) or not all(isinstance(each, ImageInput) for each in preprocess.values()):
        raise InputError(f"Expected preprocess as a tk.ImageInput, or a dict of them by input, but got {preprocess!r}.")
    return tuple(preprocess.items())


def image_ports(preprocess: NamedOptions, profiles: Sequence[tuple[TensorSpec, ...]]) -> tuple[ImagePort, ...]:
    """In the model's order."""
    names = [spec.name for spec in profiles[0]]
    options = dict(preprocess)
    if None in options:
        candidates = names if len(names) == 1 else [spec.name for spec in profiles[0] if len(spec.shape) == 4]
        if len(candidates) != 1:
            raise InputError(
                f"Say which of the inputs {names} take images, as preprocess={{NAME: tk.ImageInput(...)}}."
            )
        options = {candidates[0]: options[None]}
    if unknown := [name for name in options if name not in names]:
        raise InputError(f"preprocess names {unknown}, but the model's inputs are {names}.")
    for name, each in options.items():
        if any(
            mean > 4 * 255 * scale > 0 for mean, scale in zip(*map(each.per_channel, ("mean", "scale")), strict=True)
        ):
            log.warning("The mean of %r is far above any scaled pixel. For a mean in grey levels, give scale=1.", name)
    ports = [
        tuple(image_port(s.name, options[s.name], s.shape, s.dtype) for s in specs if s.name in options)
        for specs in profiles
    ]
    if len(set(ports)) > 1:
        raise InputError("Images are resized to one size, but the profiles give an image input different ones.")
    return ports[0]

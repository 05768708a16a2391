"""Every error that a user can cause."""


class Error(Exception):
    """Base of all TensorKiln errors."""


class InputError(Error):
    """An argument or an input tensor is not what was expected."""


class StaleCacheError(InputError):
    """A calibration cache was made for other weights, and there is no data to make it again."""


class ModelError(Error):
    """A model can't be read, is invalid, or uses something unsupported."""


class EngineFileError(Error):
    """An engine file can't be read or written, or was made for another machine."""


class DeviceError(Error):
    """A device is missing or unusable, or its driver reported a failure."""


class OutOfMemoryError(DeviceError):
    """The device has too little free memory."""

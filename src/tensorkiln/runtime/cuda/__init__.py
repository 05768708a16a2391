"""The `cuda` device, on the driver API."""

"""Starts Ray so that nothing leaves the machine, or joins a cluster.

Left alone, Ray listens on every interface without a password, and finds its own address by the route to a public
DNS server. Its dashboard's process starts even with the dashboard off, and asks the clouds' metadata services where
it is even with usage statistics off.
"""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from tensorkiln.errors import DeviceError, InputError

_FIRST_RAY = (2, 61)  # whose defaults these settings answer
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_USAGE_DISABLED": "1"}
# The first, despite its name, makes every process take the loopback address for its own, and listen only there.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_SERVE_ENABLE_HA_PROXY": "0"}


def import_ray() -> Any:
    try:
        import ray.data
    except ImportError as error:
        raise InputError("This needs Ray. Install it with: pip install 'tensorkiln[ray]'") from error
    if tuple(map(int, ray.__version__.split(".")[:2])) < _FIRST_RAY:
        raise InputError(f"This needs Ray {_FIRST_RAY[0]}.{_FIRST_RAY[1]} or later, but {ray.__version__} is here.")
    return ray


@contextmanager
def start_ray(address: str | None = None, **options: Any) -> Iterator[None]:
    """Within `with`, Ray runs: the cluster at `address` or $RAY_ADDRESS, or else a private one on this machine.

    If this process is connected to Ray already, it stays so. `options` go to `ray.init`.
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _NO_REPORTS))
        ray = import_ray()
        if not ray.is_initialized():
            options = {"logging_level": logging.ERROR, **options}
            if address == "local":
                stack.enter_context(private_cluster())
                # Ray would ask a metadata service about any TPU that it found.
                options |= {"include_dashboard": False, "resources": {"TPU": 0, **options.get("resources", {})}}
                hook = {"worker_process_setup_hook": f"{__name__}.{keep_worker_on_loopback.__name__}"}
                options["runtime_env"] = {**(options.get("runtime_env") or {}), **hook}
            elif _is_loopback(address):
                stack.enter_context(_on_loopback())
            stack.callback(ray.shutdown)
            try:
                ray.init(address, **options)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                action = "start" if address == "local" else f"join the cluster at {address!r}"
                raise DeviceError(f"Ray can't {action}: {error}") from error
        yield


@contextmanager
def private_cluster() -> Iterator[None]:
    """Nodes that start within this are on loopback, ask for a token, and have no dashboard process.

    Should a later Ray rename what is patched here, this fails before anything starts.
    """
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # other users can reach loopback too
    try:
        with (
            patch.dict(os.environ, _NO_REPORTS | token),
            _on_loopback(),
            patch("ray._private.services.start_api_server", return_value=(None, None)),
        ):
            _reread_environment()
            yield
    finally:
        _reread_environment()


def keep_worker_on_loopback() -> None:
    """Each replica of Ray Serve opens a port on every interface, and no setting prevents that."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


@contextmanager
def _on_loopback() -> Iterator[None]:
    with patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False), patch.dict(os.environ, _LOOPBACK):
        yield


def _reread_environment() -> None:
    from ray import _raylet

    _raylet.Config.initialize("")
    _raylet.AuthenticationTokenLoader.instance().reset_cache()


def _is_loopback(address: str) -> bool:
    return urlsplit(address if "://" in address else f"//{address}").hostname in ("127.0.0.1", "localhost", "::1")

"""Connect to a Ray cluster, or start one that nothing outside this machine can see."""

import contextlib
import functools
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import ModuleType
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from structio.errors import DeviceError, import_extra

#: Read by each of Ray's processes. The second keeps them on loopback, on any system.
_LOCAL_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_QUIET = {"log_to_driver": False, "logging_level": "error"}
#: Tensors up to this size travel inside a call, which is faster than through the object store.
_INLINE = {"max_direct_call_object_size": 1 << 20}
_lock = threading.Lock()
#: The address last asked for, with the one that it led to.
_joined: list[tuple[str | None, str]] = []


def connect(address: str | None) -> Any:
    """Return the `ray` module, connected. With no address, any existing connection serves."""
    with _lock:
        if address is None and "ray" not in sys.modules and "RAY_AUTH_MODE" not in os.environ:
            # Otherwise any user of this machine could run code in the workers. Ray reads these
            # when it is imported.
            os.environ["RAY_AUTH_MODE"] = "token"
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        ray = import_extra("ray", "ray")
        if ray.is_initialized():
            _check_same(ray, address)
            return ray
        try:
            if address is None or address == "local":
                _in_lasting_thread(functools.partial(_start_local, ray))
            else:
                with _on_loopback() if _is_loopback(address) else contextlib.nullcontext():
                    ray.init(address, **_QUIET)
        except Exception as error:
            action = f"join the Ray cluster at {address}" if address else "start Ray"
            raise DeviceError(f"Cannot {action}: {error}") from error
        _joined[:] = [(address, ray.get_runtime_context().gcs_address)]
        return ray


def _check_same(ray: ModuleType, address: str | None) -> None:
    current = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", current) and (address, current) not in _joined:
        raise DeviceError(
            f"This process is connected to the Ray cluster at {current}, so it cannot join "
            f"{address}. Leave the address out to use that cluster, or call ray.shutdown() first."
        )


def _is_loopback(address: str) -> bool:
    host = urlsplit(address if "://" in address else f"//{address}").hostname
    return host in ("localhost", "127.0.0.1", "::1")


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Stop Ray from replacing the loopback address by that of its route to a public server."""
    # Ray's other processes read the environment. This one has done so already.
    setting = mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    with mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT), setting:
        yield


def _start_local(ray: ModuleType) -> None:
    # Even with the dashboard and usage statistics off, the API server asks three cloud metadata
    # services where it runs. Ray has no switch for that process, and actors do not need it.
    with _on_loopback(), mock.patch("ray._private.node.Node.start_api_server"):
        # Ray would also ask a metadata service about any TPU that it found.
        ray.init(
            "local", include_dashboard=False, resources={"TPU": 0}, _system_config=_INLINE, **_QUIET
        )


def _in_lasting_thread(start: Callable[[], None]) -> None:
    """Linux kills Ray's processes when the thread that started them ends, as a caller's may."""
    started: Future[None] = Future()

    def keep() -> None:
        try:
            start()
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            threading.Event().wait()

    threading.Thread(target=keep, name="structio-ray", daemon=True).start()
    started.result()

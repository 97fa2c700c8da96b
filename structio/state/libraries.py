"""Which modules are libraries, whose own variables are no part of any model."""

import dis
import sys

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "tqdm", "typing_extensions"}


def is_ours(module: str) -> bool:
    """Whether a module is structio's own machinery. Its testing tools hold models."""
    return module.partition(".")[0] == "structio" and not module.startswith("structio.testing")


def is_library(module: object) -> bool:
    """Whether a module's own variables are taken to be no part of any model."""
    top = str(module).partition(".")[0]
    if top not in _LIBRARIES:
        return is_ours(str(module))
    # A user's file may share its name with a module of the standard library.
    file = getattr(sys.modules.get(top), "__file__", None)
    return top not in sys.stdlib_module_names or not file or file.startswith(_STDLIB)


_STDLIB = (str(dis.__file__).rpartition("dis.py")[0], sys.base_prefix, sys.base_exec_prefix)

"""Write the ONNX Runtime executor's translation as a model that stands alone."""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from structio.archive.container import replacing
from structio.errors import import_extra
from structio.executors.onnx_runtime.binding import copy_of
from structio.executors.onnx_runtime.common import ELEMENT_TYPES
from structio.executors.onnx_runtime.session import CPU, SessionSettings, open_session, ort_value
from structio.exporting.branches import Body, leaves_of
from structio.exporting.interface import Interface
from structio.verify.first_run import VerifyFile

#: Protocol buffers end at 2 GiB. Weights that come near that go in a file of their own.
MAX_INLINE_BYTES = 15 << 27
#: Smaller weights stay in the model all the same, since shape inference may have to read them.
_SMALL_BYTES = 1024
#: A runtime can map a weight that starts at a multiple of this.
_ALIGNMENT = 1 << 16


def write_onnx(path: Path, body: Body, notes: Mapping[str, str], verify: VerifyFile) -> None:
    ir = import_extra("onnx_ir", "onnxruntime")
    import_extra("onnxscript", "onnxruntime")
    from structio.exporting.onnx_branches import branching_model

    model = branching_model(body)
    model.metadata_props.update(notes)
    weights: list[Any] = list(model.graph.initializers.values())
    # The weights get a new name each time, so that an older model works until it is replaced.
    data = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.data")

    def check(written: Path) -> None:
        verify("ONNX Runtime", _runner(written, leaves_of(body)[0]))

    try:
        if sum(weight.const_value.nbytes for weight in weights) > MAX_INLINE_BYTES:
            with replacing(data) as file:
                for weight in weights:
                    weight.const_value = _store(weight.const_value, file, data.name)
        with replacing(path, check) as file:
            file.write(ir.to_proto(model).SerializeToString())
    except BaseException:
        with contextlib.suppress(OSError):
            data.unlink()
        raise
    earlier = re.compile(re.escape(path.name) + r"\.[0-9a-f]{8}\.data")
    for name in filter(earlier.fullmatch, os.listdir(path.parent)):
        if name != data.name:
            path.with_name(name).unlink(missing_ok=True)


def _store(tensor: Any, file: BinaryIO, location: str) -> object:
    """Write an initializer's tensor to the file named `location`, and return a reference to it."""
    from onnx_ir import ExternalTensor

    if tensor.nbytes < _SMALL_BYTES:
        return tensor
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset, length = file.tell(), file.write(tensor.tobytes())
    return ExternalTensor(
        location, offset, length, tensor.dtype, shape=tensor.shape, name=tensor.name
    )


def _runner(path: Path, interface: Interface) -> Callable[..., list[torch.Tensor]]:
    """Return what runs a file as a user would, with the runtime's default optimizations."""
    settings = SessionSettings([CPU], threads=None, disabled=frozenset(), pack=False)
    session = functools.cache(lambda: open_session(str(path), {}, settings))
    dtypes = {number: dtype for dtype, number in ELEMENT_TYPES.items()}

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        given = [x.cpu() for x in inputs]
        feeds = dict(zip(interface.input_names, map(ort_value, given), strict=True))
        outputs = session().run_with_ort_values(interface.output_names, feeds)
        return [
            copy_of(value, torch.empty(0, dtype=dtypes[value.element_type()], device="cpu"))
            for value in outputs
        ]

    return run

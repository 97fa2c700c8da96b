"""Write the ONNX Runtime executor's translation as a model that stands alone."""

import contextlib
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from structio.archive.container import replacing
from structio.errors import import_extra
from structio.executors.onnx_runtime.binding import copy_of
from structio.executors.onnx_runtime.common import ELEMENT_TYPES
from structio.executors.onnx_runtime.session import CPU, SessionSettings, open_session, ort_value
from structio.exporting.interface import Interface
from structio.verify import Sample
from structio.verify.first_run import verify_file

#: Protocol buffers end at 2 GiB. Weights that come near that go in a file of their own.
MAX_INLINE_BYTES = 15 << 27
#: Smaller weights stay in the model all the same, since shape inference may have to read them.
_SMALL_BYTES = 1024
#: A runtime can map a weight that starts at a multiple of this.
_ALIGNMENT = 1 << 16


def write_onnx(path: Path, interface: Interface, sample: Sample, notes: Mapping[str, str]) -> None:
    ir = import_extra("onnx_ir", "onnxruntime")
    import_extra("onnxscript", "onnxruntime")
    from structio.exporting.onnx_model import standalone_model

    def verify(written: Path) -> None:
        verify_file("ONNX Runtime", sample, lambda: _run(written, interface))

    model = standalone_model(interface)
    model.metadata_props.update(notes)
    weights: list[Any] = list(model.graph.initializers.values())
    # The weights get a new name each time, so that an older model works until it is replaced.
    data = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.data")
    try:
        if sum(weight.const_value.nbytes for weight in weights) > MAX_INLINE_BYTES:
            with replacing(data) as file:
                for weight in weights:
                    weight.const_value = _store(weight.const_value, file, data.name)
        with replacing(path, verify) as file:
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


def _run(path: Path, interface: Interface) -> list[torch.Tensor]:
    """Run the exported call as a user would, with the runtime's default optimizations."""
    settings = SessionSettings([CPU], threads=None, disabled=frozenset(), pack=False)
    examples = [x.cpu() for x in interface.examples]
    feeds = dict(zip(interface.input_names, map(ort_value, examples), strict=True))
    dtypes = {number: dtype for dtype, number in ELEMENT_TYPES.items()}
    session = open_session(str(path), {}, settings)
    return [
        copy_of(value, torch.empty(0, dtype=dtypes[value.element_type()], device="cpu"))
        for value in session.run_with_ort_values(interface.output_names, feeds)
    ]

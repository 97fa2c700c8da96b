"""Call torch's copy of oneDNN through its public C interface.

torch's operations describe the problem to oneDNN anew on every call, which takes 50 µs, and cannot
say which layout a weight should have without packing one. Here a kernel is prepared once.
"""

import contextlib
import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from structio.locks import cached_property
from structio.torch_private.linked import linked_functions
from structio.torch_private.onednn import (
    NO_ACTIVATION,
    NO_SIDES,
    Activation,
    Dtypes,
    Geometry,
    Problem,
    Shape,
    channels_last,
)

#: The constants below are those of this major version.
_VERSION = 3
_CPU, _IN_ORDER, _ANY_LAYOUT, _INFERENCE, _DIRECT, _OWN_SCRATCH = 1, 1, 1, 96, 1, 1
_QUERY_NAME, _QUERY_SOURCE, _QUERY_WEIGHT, _QUERY_RESULT, _QUERY_SCRATCH = 8, 129, 131, 133, 136
_SOURCE, _RESULT, _WEIGHT, _BIAS, _SCRATCH, _SCALES = 1, 17, 33, 41, 80, 4096
_OUT_OF_MEMORY, _UNIMPLEMENTED, _DIRECT_TRANSPOSED = 1, 3, 0xA
_DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3, torch.int8: 5, torch.uint8: 6}
#: A matrix is packed in the layout that oneDNN prefers for this many rows.
TYPICAL_ROWS = 128
#: The older kernels take channels in blocks as wide as a vector of AVX2 or of AVX-512.
_BLOCK = {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability())
#: Each activation's number, and its parameters if it is given none.
_ACTIVATIONS: dict[str, tuple[int, tuple[float, ...]]] = {
    "relu": (0x20, ()),
    "leaky_relu": (0x20, ()),
    "tanh": (0x21, ()),
    "sigmoid": (0x29, ()),
    "gelu_tanh": (0x2B, ()),
    "silu": (0x2C, (1,)),
    "hardtanh": (0x2E, ()),
    "gelu": (0x31, ()),
    "hardswish": (0x34, (1 / 6, 0.5)),
}
#: The kinds of object that are created here, and the functions that return a status.
_KINDS = "stream memory memory_desc post_ops primitive primitive_attr primitive_desc"
_STATUS = """
    convolution_forward_primitive_desc_create engine_create memory_create
    memory_desc_create_with_strides memory_desc_create_with_tag memory_desc_create_with_string_tag
    deconvolution_forward_primitive_desc_create memory_desc_equal primitive_desc_query
    post_ops_append_eltwise post_ops_create primitive_attr_create primitive_attr_set_post_ops
    primitive_attr_set_scratchpad_mode primitive_create reorder_primitive_desc_create stream_create
    matmul_primitive_desc_create primitive_attr_set_scales_mask
"""
_PROTOTYPES = {
    **dict.fromkeys(_STATUS.split(), ctypes.CFUNCTYPE(c_int)),
    **{f"{kind}_destroy": ctypes.PYFUNCTYPE(c_int, c_void_p) for kind in _KINDS.split()},
    "memory_desc_get_size": ctypes.CFUNCTYPE(c_size_t, c_void_p),
    "memory_set_data_handle": ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p),
    "primitive_desc_query_md": ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int, c_int),
    "primitive_execute": ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_void_p),
    "version": ctypes.CFUNCTYPE(ctypes.POINTER(c_int)),
}


@functools.cache
def _library() -> dict[str, Callable[..., Any]]:
    found = linked_functions([f"dnnl_{name}" for name in _PROTOTYPES])
    return (
        {name: cast(found[f"dnnl_{name}"]) for name, cast in _PROTOTYPES.items()} if found else {}
    )


@functools.cache
def is_available() -> bool:
    """Whether the functions were found, and give torch's result for a small convolution."""
    if not _library() or _library()["version"]()[0] != _VERSION:
        return False
    values = torch.arange(18, dtype=torch.float32, device="cpu").sin()
    x, weight, bias = values[:12].view(4, 3), values[12:].view(2, 3), values[:2]
    problem = Problem((4, 3), (2, 3), NO_SIDES, True, Activation("tanh"))
    with contextlib.suppress(RuntimeError):
        kernel = Kernel(problem)
        result = kernel(x, kernel.pack(weight), bias)
        return result.allclose(((x[:, None] * weight).sum(2) + bias).tanh(), atol=1e-4)
    return False


class NoKernel(RuntimeError):
    """oneDNN has no fast kernel for a problem on this processor."""


def _call(name: str, *arguments: object) -> None:
    _check(_library()[name](*arguments), name)


def _check(status: int, name: str) -> None:
    if status:
        error = {_OUT_OF_MEMORY: MemoryError, _UNIMPLEMENTED: NoKernel}.get(status, RuntimeError)
        raise error(f"oneDNN's {name} failed with status {status}.")


class _Handle(c_void_p):
    """An object of oneDNN's, which lasts as long as this does."""

    # A finaliser that ran Python code could swallow an interrupt. So `__del__` is `_destroy`,
    # a C function. Until the object has been created that is `int`, whose call does nothing.
    _destroy: Callable[[], object] = int
    __del__ = property(operator.attrgetter("_destroy"))

    def __init__(self, kind: str, *arguments: object, maker: str = "") -> None:
        _call(maker or f"{kind}_create", ctypes.byref(self), *arguments)
        self._destroy = functools.partial(_library()[f"{kind}_destroy"], self.value)


@functools.cache
def _engine() -> c_void_p:
    """It is never destroyed, so that it outlives all else when the process exits."""
    engine = c_void_p()
    _call("engine_create", ctypes.byref(engine), _CPU, c_size_t(0))
    return engine


def _sizes(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * 12)(*values)


def _strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype = torch.float32
) -> _Handle:
    arguments = len(shape), _sizes(shape), _DTYPES[dtype], _sizes(strides)
    return _Handle("memory_desc", *arguments, maker="memory_desc_create_with_strides")


def _tagged(shape: Sequence[int], tag: str, dtype: torch.dtype) -> _Handle:
    maker, layout = ("tag", _ANY_LAYOUT) if tag == "any" else ("string_tag", tag.encode())
    arguments = len(shape), _sizes(shape), _DTYPES[dtype], layout
    return _Handle("memory_desc", *arguments, maker=f"memory_desc_create_with_{maker}")


class _ExecutionArgument(ctypes.Structure):
    _fields_ = ("role", c_int), ("memory", c_void_p)


#: What one call needs: a memory object for each role, a stream, and the arguments with their count.
_Frame = tuple[list[_Handle], _Handle, int, ctypes.Array[_ExecutionArgument]]


class _Primitive:
    """Runs on the tensors for the `roles`, in order. Threads may call it at the same time."""

    def __init__(self, description: _Handle, roles: dict[int, c_void_p]) -> None:
        library = _library()
        self._handle, self._description = _Handle("primitive", description), description
        self._point, self._execute = library["memory_set_data_handle"], library["primitive_execute"]
        scratch = _query(description, _QUERY_SCRATCH)
        self._scratch_bytes = library["memory_desc_get_size"](scratch)
        self._roles = {**roles, _SCRATCH: scratch} if self._scratch_bytes else roles
        #: The frames that no call is using.
        self._idle: list[_Frame] = []

    def _frame(self) -> _Frame:
        memories = [_Handle("memory", each, _engine(), None) for each in self._roles.values()]
        arguments = (_ExecutionArgument * len(memories))(
            *map(_ExecutionArgument, self._roles, memories)
        )
        return memories, _Handle("stream", _engine(), _IN_ORDER), len(memories), arguments

    def run(self, *tensors: Tensor) -> None:
        if self._scratch_bytes:
            tensors += (torch.empty(self._scratch_bytes, dtype=torch.uint8, device="cpu"),)
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._frame()
        memories, stream, count, arguments = frame
        for memory, tensor in zip(memories, tensors, strict=True):
            if not (address := tensor.data_ptr()):
                raise RuntimeError("A layer was given a tensor that has no memory.")
            self._point(memory, address)
        _check(self._execute(self._handle, stream, count, arguments), "primitive_execute")
        self._idle.append(frame)


def _query(description: _Handle, what: int, index: int = 0) -> c_void_p:
    """The result lasts as long as `description` does."""
    return c_void_p(_library()["primitive_desc_query_md"](description, what, index))


def _name(description: _Handle) -> str:
    name = ctypes.c_char_p()
    _call("primitive_desc_query", description, _QUERY_NAME, 0, ctypes.byref(name))
    return (name.value or b"").decode()


@functools.lru_cache(maxsize=64)
def _attributes(activation: Activation, scaled_dim: int | None = None) -> _Handle:
    """`scaled_dim` is the dimension of the weight along which it has scales, if it has any."""
    attributes = _Handle("primitive_attr")
    _call("primitive_attr_set_scratchpad_mode", attributes, _OWN_SCRATCH)
    if scaled_dim is not None:
        _call("primitive_attr_set_scales_mask", attributes, _WEIGHT, 1 << scaled_dim)
    if activation != NO_ACTIVATION:
        number, defaults = _ACTIVATIONS[activation.name]
        alpha, beta = (*(activation.scalars or defaults), 0, 0)[:2]
        steps = _Handle("post_ops")
        _call("post_ops_append_eltwise", steps, number, c_float(alpha), c_float(beta))
        _call("primitive_attr_set_post_ops", attributes, steps)
    return attributes


def _rearrange(source: Tensor, before: c_void_p, target: Tensor, after: c_void_p) -> Tensor:
    arguments = before, _engine(), after, _engine(), _attributes(NO_ACTIVATION)
    description = _Handle("primitive_desc", *arguments, maker="reorder_primitive_desc_create")
    _Primitive(description, {_SOURCE: before, _RESULT: after}).run(source, target)
    return target


def _image(shape: Shape, dtype: torch.dtype) -> _Handle:
    return _strided(shape, channels_last(shape), dtype)


def _grouped(problem: Problem) -> Shape:
    (outputs, *rest), groups = problem.weight, problem.geometry.groups
    return (groups, outputs // groups, *rest) if groups > 1 else problem.weight


def _convolution(problem: Problem, layout: str) -> _Handle:
    image, weight, (padding, stride, dilation, _, extras), biased, activation, dtypes = problem
    after = padding if extras is None else [*map(operator.sub, padding, extras)]
    kind, method = (
        ("convolution", _DIRECT) if extras is None else ("deconvolution", _DIRECT_TRANSPOSED)
    )
    return _Handle(
        "primitive_desc",
        *(_engine(), _INFERENCE, method),
        _image(image, dtypes.image),
        _tagged(_grouped(problem), layout, dtypes.weight),
        _strided(weight[:1], [1]) if biased else None,
        _image(problem.result, dtypes.result),
        *map(_sizes, (stride, [step - 1 for step in dilation], padding, after)),
        _attributes(activation, 0 if dtypes.weight == torch.int8 else None),
        maker=f"{kind}_forward_primitive_desc_create",
    )


def _product(problem: Problem, rows: int, weight: c_void_p) -> _Handle:
    (outputs, inputs), dtypes = problem.weight, problem.dtypes
    return _Handle(
        "primitive_desc",
        *(_engine(), _image((rows, inputs), dtypes.image), weight),
        _image((1, outputs), torch.float32) if problem.biased else None,
        _image((rows, outputs), dtypes.result),
        _attributes(problem.activation, 1 if dtypes.weight == torch.int8 else None),
        maker="matmul_primitive_desc_create",
    )


def _packed_product(problem: Problem) -> _Handle | None:
    """Return a matrix product that reads one layout of the weight for any number of rows.

    Those whose names start with "brg" do. The others rearrange the weight on every call.
    """
    dtypes = problem.dtypes
    # The products that widen a sixteen-bit weight give wrong results for long rows.
    if dtypes.image == torch.float32 != dtypes.weight:
        return None
    typical = _product(problem, TYPICAL_ROWS, _tagged(problem.weight[::-1], "any", dtypes.weight))
    if not _name(typical).startswith("brg"):
        return None
    product = _product(problem, problem.image[0], _query(typical, _QUERY_WEIGHT))
    return product if _name(product).startswith("brg") else None


def _describe(problem: Problem, one_layout: bool) -> tuple[_Handle, Shape | None]:
    """Choose an implementation, and give the shape in which it takes the weight.

    A linear layer runs as a matrix product, which takes the weight transposed and gives None for
    its shape, or else as a 1x1 convolution.
    """
    if problem.geometry == NO_SIDES:
        if product := _packed_product(problem):
            return product, None
        (rows, inputs), outputs = problem.image, problem.weight[0]
        image, weight = (1, inputs, rows, 1), (outputs, inputs, 1, 1)
        problem = problem._replace(image=image, weight=weight, geometry=Geometry())
    _, stride, _, groups, extras = problem.geometry
    if one_layout and _BLOCK and groups == 1 and extras is None and problem.dtypes == Dtypes():
        # In oneDNN's notation, outputs (a) and inputs (b) are cut into blocks.
        older = _convolution(problem, f"AB{'cde'[: len(stride)]}{_BLOCK}b{_BLOCK}a")
        if _name(older).startswith("jit"):
            return older, problem.weight
    return _convolution(problem, "any"), _grouped(problem)


class Kernel:
    """Solves one problem, or raises `NoKernel`. Its code is generated when it is first called.

    With `one_layout`, a convolution comes from an older family of kernels, which reads the same
    layout of the weight for every shape, and is about a tenth slower.
    """

    def __init__(self, problem: Problem, one_layout: bool = False) -> None:
        self.problem, self._shape, self._dtype = problem, problem.result, problem.dtypes.result
        self._strides = channels_last(self._shape)
        self._description, self._weight_shape = _describe(problem, one_layout)
        #: The name of oneDNN's implementation.
        self.name = _name(self._description)
        if self.name.startswith("ref") or self.name.endswith(":any"):
            raise NoKernel("oneDNN has only its reference kernel, which is very slow.")
        self._weight = _query(self._description, _QUERY_WEIGHT)

    def has_layout_of(self, other: "Kernel") -> bool:
        """Whether this kernel can use a weight that the other has packed."""
        return bool(_library()["memory_desc_equal"](self._weight, other._weight))

    @cached_property
    def _run(self) -> Callable[..., None]:
        description, problem = self._description, self.problem
        roles = {
            _SOURCE: _query(description, _QUERY_SOURCE),
            _WEIGHT: self._weight,
            _RESULT: _query(description, _QUERY_RESULT),
        }
        if problem.biased:
            roles[_BIAS] = _query(description, _QUERY_WEIGHT, 1)
        elif problem.dtypes.weight == torch.int8:
            roles[_SCALES | _WEIGHT] = _strided(problem.weight[:1], [1])
        return _Primitive(description, roles).run

    def _as_taken(self, weight: Tensor) -> Tensor:
        return weight.T if self._weight_shape is None else weight.reshape(self._weight_shape)

    def pack(self, weight: Tensor) -> Tensor:
        weight = self._as_taken(weight.resolve_neg())
        shape = weight.shape
        order = sorted(range(weight.dim()), key=weight.stride().__getitem__, reverse=True)
        # A dense weight is read where it is. The strides of sizes of one could be anything.
        weight = weight.permute(order).contiguous().to(self.problem.dtypes.weight)
        dense = (math.prod(weight.shape[order.index(dim) + 1 :]) for dim in range(len(order)))
        plain = _strided(shape, list(dense), weight.dtype)
        size = _library()["memory_desc_get_size"](self._weight)
        packed = torch.empty(size, dtype=torch.uint8, device="cpu")
        return _rearrange(weight, plain, packed, self._weight)

    def unpack(self, packed: Tensor) -> Tensor:
        weight = torch.empty(self.problem.weight, dtype=self.problem.dtypes.weight, device="cpu")
        view = self._as_taken(weight)
        _rearrange(packed, self._weight, view, _strided(view.shape, view.stride(), view.dtype))
        return weight

    def __call__(self, x: Tensor, packed: Tensor, vector: Tensor | None) -> Tensor:
        """Read the image channels-last from where `x` starts, and give a channels-last result.

        `vector` is the bias or the scales. Nothing is checked: it must be contiguous, each tensor
        must have the problem's dtype, and none may be a lazy negation.
        """
        result = torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device="cpu")
        if vector is None:
            self._run(x, packed, result)
        else:
            self._run(x, packed, result, vector)
        return result


@functools.cache
def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether the processor has instructions for products of this sixteen-bit type.

    torch's own test also passes where oneDNN emulates them, at a third of float32's speed.
    """
    shape, dtypes = (TYPICAL_ROWS, TYPICAL_ROWS), Dtypes(dtype, dtype, dtype)
    with contextlib.suppress(NoKernel):
        problem = Problem(shape, shape, NO_SIDES, False, NO_ACTIVATION, dtypes)
        return is_available() and Kernel(problem).name.startswith("brg")
    return False

"""Prove that running a function changes nothing and cannot fail, whatever its tensors hold.

`cond` computes both of two such bodies and selects, so that one trace serves either condition.
The proof has two parts: the bytecode stores nothing and calls only what is listed here, and a
trial run meets only listed operations. Anything unknown counts as harmful.
"""

import dis
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from structio.program.graph import draws
from structio.torch_private import dispatch
from structio.torch_private.operators import Operator, argument_named, schema_of

#: Functions, methods and ATen operations that take any floating-point values.
_TOTAL = frozenset(
    """abs add addmm alias amax amin batch_norm bmm cat clamp clamp_max clamp_min clone contiguous
    conv1d conv2d conv3d cos cumsum detach div dropout elu eq exp expand flatten flip full_like ge
    gelu gt hardsigmoid hardswish hardtanh layer_norm le leaky_relu linear log log1p log_softmax lt
    masked_fill matmul max maximum mean min minimum mm mul ne neg ones_like permute pow reciprocal
    relu relu6 reshape rsqrt rsub select sigmoid sign silu sin slice softmax softplus sqrt square
    squeeze stack sub sum t tanh transpose unsqueeze view where zeros_like""".split()
)
_ATTRIBUTES = _TOTAL | {"shape", "size", "dim", "dtype"}
_FUNCTIONS = [getattr(home, n, None) for home in (torch, nn.functional) for n in _TOTAL]
_MODULES = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm),
    *(nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.LeakyReLU, nn.Softmax),
    *(nn.Identity, nn.Flatten, nn.Dropout),
)
_DATA = (Tensor, nn.Parameter, int, float, bool, str, type(None), torch.dtype)
#: How the names of the instructions that act only on the frame start, from Python 3.10 on.
_LOCAL = (
    *("RESUME", "COPY", "SWAP", "NOP", "PUSH_NULL", "POP_TOP", "PRECALL", "KW_NAMES", "CALL"),
    *("LOAD_CONST", "LOAD_SMALL_INT", "STORE_FAST", "UNPACK_SEQUENCE", "RETURN_VALUE"),
    *("RETURN_CONST", "BINARY_", "UNARY_", "COMPARE_OP", "BUILD_LIST", "BUILD_TUPLE"),
    *("BUILD_SLICE", "LIST_EXTEND"),
)
_UNKNOWN = object()


def _attribute(holder: object, name: str) -> object:
    """Look an attribute up without running any code."""
    found = inspect.getattr_static(holder, name, _UNKNOWN)
    if isinstance(holder, nn.Module) and found is _UNKNOWN:
        for table in dispatch.MODULE_MEMBERS:
            found = vars(holder)[table].get(name, found)
    of_class = found is inspect.getattr_static(type(holder), name, None)
    if of_class and isinstance(found, types.FunctionType):
        return types.MethodType(found, holder)
    return found


def _inert(value: Any, depth: int = 0) -> bool:
    """Whether a value is plain data, or something to call that has no effect in Python."""
    if type(value) in _DATA or any(value is function for function in _FUNCTIONS):
        return True
    if depth > 8:
        return False
    if isinstance(value, nn.Module):
        if dispatch.has_forward_hooks(value) or "forward" in vars(value):
            return False
        if type(value) is nn.Sequential:
            return all(_inert(child, depth + 1) for child in value)
        usual_call = type(value).__call__ is nn.Module.__call__
        return type(value) in _MODULES or (usual_call and _inert(value.forward, depth + 1))
    if isinstance(value, types.MethodType):
        return _inert_code(value.__func__, [value.__self__], depth + 1)
    return _inert_code(value, [], depth + 1)


def _inert_code(function: object, bound: list[object], depth: int) -> bool:
    if not isinstance(function, types.FunctionType):
        return False
    code = function.__code__
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if len(bound) > code.co_argcount or any(type(value) not in _DATA for value in defaults):
        return False
    known = dict(zip(code.co_varnames, bound, strict=False))
    known.update(zip(code.co_freevars, map(_contents, function.__closure__ or ()), strict=True))
    # What came from outside and is on top of the stack. None stands for a local value.
    top: object = None
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if type(top) not in _DATA:
                top = _attribute(top, step.argval)
            elif step.argval not in _ATTRIBUTES:
                return False
            continue
        loaded: list[object] = [None]
        if step.opname == "LOAD_GLOBAL":
            loaded = [function.__globals__.get(step.argval, _UNKNOWN)]
        elif step.opname == "LOAD_DEREF" or "LOAD_FAST" in step.opname:
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            loaded = [known.get(name) for name in names]
        elif not step.opname.startswith(_LOCAL):
            return False
        *used, top = top, *loaded
        if not all(_inert(value, depth) for value in used):
            return False
    return True


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNKNOWN


class _Harmful(Exception):
    pass


def _trial_operation(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    schema = schema_of(op)
    if (
        schema.name.removeprefix("aten::") not in _TOTAL
        or schema.is_mutable
        or draws(op, args, kwargs)
        or argument_named(op, args, kwargs, "training")
    ):
        raise _Harmful
    with dispatch.unobserved():
        result = op(*args, **kwargs)
    # Integers can be divided by zero, or overflow a narrow device.
    if not isinstance(result, Tensor) or not (
        result.is_floating_point() or result.dtype == torch.bool
    ):
        raise _Harmful
    return result


def harmless_result(body: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """Return `body(*inputs)`, hidden from the trace, or None unless it is proved harmless."""
    with dispatch.function_modes_off():
        if not _inert(body):
            return None
        try:
            with dispatch.OperationMode(_trial_operation).active():
                return body(*inputs)
        except Exception:
            # If this body is the one to run, it will raise again.
            return None

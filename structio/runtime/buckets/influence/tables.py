"""What a program computes from sizes and weights alone, such as positions and causal masks.

Padding must leave that as it is: a number stays equal, and a tensor only grows at its ends.
"""

import operator

import torch
from torch import Tensor, fx

from structio.program import Program
from structio.program.dependence import computed_from, input_dependent
from structio.program.graph import ancestors
from structio.program.passes.editing import arguments_of
from structio.torch_private.operators import Operator
from structio.torch_private.tensors import address

#: Parameters that say how large a result is, and not what is in it.
_EXTENTS = frozenset("end length normalized_shape output_size repeats shape size sizes".split())


def is_extent(parameter: str, position: int) -> bool:
    """Whether an argument, or the item at a position in it, only says where a result ends."""
    return parameter in _EXTENTS or (parameter == "pad" and position % 2 == 1)


def grows_with_sizes(program: Program, length: fx.Node) -> bool:
    """A length that is computed from a remainder can shrink as the sizes grow."""
    return length not in computed_from(program, frozenset({operator.mod}))


def tables_of(program: Program, outputs: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Find what these outputs take from sizes, other than extents, each with a user."""
    dependent, sized = input_dependent(program), set(program.inputs)
    for node in program.operations:
        if not sized.isdisjoint(node.all_input_nodes):
            sized.add(node)
    sized -= dependent
    found = {node: node for node in outputs if node in sized}
    for user in sorted(ancestors(outputs) & dependent):
        if sized.isdisjoint(user.all_input_nodes):
            continue
        named = arguments_of(user) if isinstance(user.target, Operator) else {"": user.args}
        for name, given in named.items():
            for position, x in enumerate(given if isinstance(given, list | tuple) else [given]):
                if not isinstance(x, fx.Node) or x not in sized:
                    continue
                if not (is_extent(name, position) and grows_with_sizes(program, x)):
                    found.setdefault(x, user)
    return found


def starts(small: Tensor, large: Tensor) -> bool:
    """Whether `large` starts with `small` in every dimension."""
    if small is large:
        return True
    if (small.dtype, small.dim()) != (large.dtype, large.dim()):
        return False
    part = large[tuple(map(slice, small.shape))]
    if part.shape != small.shape:
        return False
    if (address(part), part.stride()) == (address(small), small.stride()):
        return True
    if not small.is_floating_point():
        return torch.equal(small, part)
    rounding = 4 * torch.finfo(small.dtype).eps
    return torch.allclose(small, part, rtol=rounding, atol=rounding, equal_nan=True)

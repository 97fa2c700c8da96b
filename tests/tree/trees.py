"""One corpus of containers, and random trees and edits over it."""

import collections
import dataclasses
import enum
import types

import numpy as np
import optree
import torch
from hypothesis import strategies as st
from torch.utils import _pytree

from structio import ICustomArgParser

Pair = collections.namedtuple("Pair", "low high")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Tagged(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))

    def __getnewargs__(self):
        return tuple(self)


class Stack(list):
    def __init__(self, *items):
        super().__init__(items)
        self.note = "kept"


class Table(dict):
    def __init__(self, first, second):
        super().__init__(b=first, a=second)


class Ordered(collections.OrderedDict):
    pass


class Encoding(collections.UserDict):
    pass


@dataclasses.dataclass
class Record:
    first: object
    second: object

    def __post_init__(self):
        self.initialised = getattr(self, "initialised", 0) + 1


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: object
    second: object


class Plain:
    def __init__(self, first, second):
        self.first, self._second = first, second


class Slotted:
    __slots__ = ("first", "second", "unset")

    def __init__(self, first, second):
        self.first, self.second = first, second


class Box:
    def __init__(self, a, b, scale=1):
        self.a, self.b, self.scale = a, b, scale


class Crate(Box):
    pass


class BoxParser(ICustomArgParser):
    def __init__(self, takes=2):
        self.takes = takes

    def yieldTensors(self, struct):
        yield struct.a
        yield struct.b

    def reconstruct(self, structure, tensor_iterator):
        a, b, *_ = *(next(tensor_iterator) for _ in range(self.takes)), None
        return type(structure)(a, b, structure.scale)


class WithTorch(Plain):
    pass


class WithOptree(Plain):
    pass


_pytree.register_pytree_node(
    WithTorch, lambda v: ([v.first, v._second], "c"), lambda c, _: WithTorch(*c)
)
optree.register_pytree_node(
    WithOptree,
    lambda v: ([v.first, v._second], "c"),
    lambda _, c: WithOptree(*c),
    namespace=optree.registry.__GLOBAL_NAMESPACE,
)

#: Each makes a container around two values.
CONTAINERS = {
    "tuple": lambda a, b: (a, b),
    "list": lambda a, b: [a, b],
    "dict": lambda a, b: {"z": a, "a": b},
    "mixed keys": lambda a, b: {1: a, ("k", None): b},
    "float keys": lambda a, b: {1.0: a, ("k", None): b},
    "hostile keys": lambda a, b: {"'\"\n{x}": a, "]; import os; os._exit(1) #": b},
    "OrderedDict": lambda a, b: collections.OrderedDict(z=a, a=b),
    "defaultdict": lambda a, b: collections.defaultdict(list, z=a, a=b),
    "defaultdict of int": lambda a, b: collections.defaultdict(int, z=a, a=b),
    "deque": lambda a, b: collections.deque([a, b], maxlen=3),
    "UserDict": lambda a, b: Encoding(z=a, a=b),
    "namedtuple": Pair,
    "tuple subclass": Tagged,
    "list subclass": Stack,
    "dict subclass": Table,
    "OrderedDict subclass": lambda a, b: Ordered(z=a, a=b),
    "return type": lambda a, b: torch.return_types.max((a, b)),
    "dataclass": Record,
    "frozen slots dataclass": Frozen,
    "object": Plain,
    "slots": Slotted,
    "namespace": lambda a, b: types.SimpleNamespace(z=a, a=b),
    "torch pytree": WithTorch,
    "optree": WithOptree,
}
CONSTANTS = [None, 0, 1, True, 1.0, 0.0, -0.0, float("nan"), "a", b"a", 2j, torch.float16]
CONSTANTS += [Colour.RED, Colour.BLUE, torch.Size([2]), slice(1, 2), range(2), ..., len, (), [], {}]
CONSTANTS += [frozenset({1}), frozenset({True}), np.float32(1), {1}]
DATA = [
    lambda: torch.randn(2),
    lambda: torch.randn(3),
    lambda: torch.randn(2, 1),
    lambda: torch.randn(()),
    lambda: torch.randn(2).double(),
    lambda: torch.randint(9, (2,)),
    lambda: np.random.rand(2).astype("f4"),
]

#: A plan is a number, for a leaf, or a container's name and two plans.
leaf_plans = st.integers(-len(DATA) * 3, len(CONSTANTS) - 1)
plans = st.recursive(
    leaf_plans,
    lambda inner: st.tuples(st.sampled_from(list(CONTAINERS)), inner, inner),
    max_leaves=8,
)


def grow(plan):
    """Build a plan's tree, with fresh values in its tensors."""
    if isinstance(plan, tuple):
        return CONTAINERS[plan[0]](grow(plan[1]), grow(plan[2]))
    if plan < 0:
        return DATA[plan % len(DATA)]()
    constant = CONSTANTS[plan]
    return constant.copy() if isinstance(constant, list | dict | set) else constant


@st.composite
def edited(draw, plan):
    """Change one place in a plan, or none."""
    if not isinstance(plan, tuple):
        return draw(st.just(plan) | plans)
    name, left, right = plan
    return draw(
        st.one_of(
            edited(left).map(lambda new: (name, new, right)),
            edited(right).map(lambda new: (name, left, new)),
            st.sampled_from(list(CONTAINERS)).map(lambda new: (new, left, right)),
            st.just((name, right, left)),
        )
    )

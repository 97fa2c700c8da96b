"""How a model is compiled and run."""

import copy
import enum
import numbers
import os
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, NoReturn, SupportsIndex

from typing_extensions import Self

from structio.dims import declared_sizes
from structio.errors import Error, did_you_mean
from structio.poptorch_names import OMITTED_OPTIONS, refuse_name


class OutputMode(enum.IntEnum):
    """Which device iterations' outputs a call returns."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


@dataclass(frozen=True, eq=False)
class Int8:
    """Quantize to 8 bits, calibrating on `samples`.

    A sample is one call: a tuple of positional arguments, a mapping of keyword arguments, or any
    other object as the only argument.
    """

    samples: Iterable[Any] = field(repr=False)
    per_channel: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.samples, Mapping) or hasattr(self.samples, "shape"):
            raise Error("Int8 takes several calls to calibrate on. Put a single one in a list.")
        object.__setattr__(self, "samples", tuple(self.samples))
        if not self.samples:
            raise Error("Int8 needs at least one sample call to calibrate on.")


@dataclass(frozen=True)
class Bucket:
    """A size that varies between calls, and the sizes that it is padded to.

    `dims` gives the dimension that has this size in each argument, by path. `pad` is the value
    to pad with, for all of them or by path.
    """

    dims: Mapping[str, int]
    sizes: Sequence[int]
    pad: float | Mapping[str, float] = 0

    def __post_init__(self) -> None:
        dims = self.dims.items() if isinstance(self.dims, Mapping) else ()
        if not dims or not all(type(path) is str and type(dim) is int for path, dim in dims):
            raise Error(f"Bucket dims must map paths to dimensions, as {{'x': 0}}: {self.dims!r}.")
        if not isinstance(self.sizes, Iterable):
            raise Error(f"Bucket sizes must be a list, as [8, 32], not {self.sizes!r}.")
        pads = self.pad.values() if isinstance(self.pad, Mapping) else [self.pad]
        if not all(isinstance(value, numbers.Real) for value in pads):
            raise Error(f"Bucket pad takes a number, or numbers by path, not {self.pad!r}.")
        if any(isinstance(value, int) and not -(2**63) <= value < 2**63 for value in pads):
            raise Error(f"Bucket pad takes integers of up to 64 bits, not {self.pad!r}.")
        sizes = sorted({_positive("A bucket size", size) for size in self.sizes})
        if not sizes:
            raise Error("A Bucket needs at least one size.")
        if isinstance(self.pad, Mapping) and (unknown := self.pad.keys() - self.dims.keys()):
            raise Error(f"Bucket pad names {sorted(unknown)}, which dims does not list.")
        object.__setattr__(self, "dims", dict(self.dims))
        object.__setattr__(self, "sizes", tuple(sizes))
        object.__setattr__(self, "pad", copy.copy(self.pad))


_PRECISIONS = (None, "bfloat16", "float16", "int8")
FIXED_OPTIONS = (
    "A wrapper's options are fixed. Change a copy from compiled.options.clone(), and make another "
    "wrapper with inferenceModel(model, options). The model's own attribute of that name is "
    "compiled.model.options."
)


class _Default(int):
    """A field's default, which can be told from the same number given by the user."""


_ONE = _Default(1)
_POSITIVE = (
    "cache_max_bytes",
    "device_iterations",
    "merge_calls",
    "output_return_period",
    "replication_factor",
)


@dataclass(slots=True)
class Options:
    """Settings for `inferenceModel`. The wrapper keeps its own copy."""

    #: A registered name or an `Executor`.
    executor: Any = "host"
    #: How many signatures compile before a further one raises. `None` takes any number, and is the
    #: default with `dynamic=True`.
    max_signatures: int | None = _ONE
    #: A folder in which executors keep their compiles between processes.
    cache_dir: str | os.PathLike[str] | None = None
    _: KW_ONLY
    #: True if any size or number may vary, or else `{path: {dim: torch.export.Dim(...)}}`.
    dynamic: bool | Mapping[str, Any] = False
    #: Further methods or submodules to compile, by name.
    methods: Sequence[str] = ()
    #: With "eager", a call that would be refused runs the model itself.
    fallback: str | None = None
    #: Up to this many calls that wait at the same time run as one. It needs `dynamic`.
    merge_calls: int = 1
    #: The size to which `cache_dir` is held.
    cache_max_bytes: int = 4 << 30
    #: "bfloat16", "float16", "int8" or an `Int8`.
    precision: str | Int8 | None = None
    #: The submodules that `precision` leaves alone, by name.
    keep_float: Sequence[str] = ()
    #: The sizes to which calls are padded.
    buckets: Sequence[Bucket] = ()
    #: This and the next four are PopTorch's, and are described at their setters below.
    device_iterations: int = 1
    replication_factor: int = 1
    output_mode: OutputMode = OutputMode.Default
    output_return_period: int = 1
    random_seed: int | None = None
    #: Fix the clock, files and Python's or NumPy's random numbers when tracing, and do not refuse.
    assume_constant: bool = False
    #: Also honour the types registered in this optree namespace.
    namespace: str = ""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        known = [item.name for item in fields(cls)]
        for name in kwargs:
            if name not in known:
                raise Error(f"Options has no {name!r}.{did_you_mean(name, known)}")
        return object.__new__(cls)

    def __post_init__(self) -> None:
        if not isinstance(self.dynamic, bool):
            declared_sizes(self.dynamic)
            self.dynamic = {path: copy.copy(dims) for path, dims in self.dynamic.items()}
        elif self.dynamic and type(self.max_signatures) is _Default:
            self.max_signatures = None
        if not isinstance(self.max_signatures, _Default | None):
            self.max_signatures = _positive("max_signatures", self.max_signatures)
        for name in _POSITIVE:
            setattr(self, name, _positive(name, getattr(self, name)))
        if not isinstance(self.output_mode, OutputMode):
            raise Error(f"outputMode takes a structio.OutputMode, not {self.output_mode!r}.")
        seed = self.random_seed
        if seed is not None and (type(seed) is not int or not -(2**63) <= seed < 2**64):
            raise Error(f"randomSeed takes an integer of up to 64 bits, not {seed!r}.")
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise Error(f"cache_dir takes the path of a folder, not {self.cache_dir!r}.")
        if self.precision not in _PRECISIONS and type(self.precision) is not Int8:
            raise Error(
                "precision takes 'bfloat16', 'float16', 'int8' or Int8(samples), "
                f"not {self.precision!r}."
            )
        if not isinstance(self.assume_constant, bool):
            raise Error(f"assume_constant takes True or False, not {self.assume_constant!r}.")
        if not isinstance(self.namespace, str):
            raise Error(f"namespace takes the name of an optree namespace, not {self.namespace!r}.")
        self.keep_float = _names("keep_float", self.keep_float, "lm_head")
        methods = _names("methods", self.methods, "decode")
        self.methods = tuple(name for name in methods if name not in ("forward", "__call__"))
        if self.fallback not in (None, "eager"):
            raise Error(f"fallback takes 'eager' or None, not {self.fallback!r}.")
        if self.fallback and self.device_iterations * self.replication_factor > 1:
            raise Error(
                "fallback cannot be used with deviceIterations or replicationFactor: a step may be "
                "refused after others have had their effects."
            )
        buckets = self.buckets
        if not isinstance(buckets, list | tuple) or any(type(b) is not Bucket for b in buckets):
            raise Error(f"buckets takes a list of structio.Bucket, not {buckets!r}.")
        self.buckets = tuple(buckets)

    def _set(self, **values: object) -> Self:
        """Set fields. A copy is checked first, so that a refused value changes nothing."""
        trial = copy.copy(self)
        for options in (trial, self):
            for name, value in values.items():
                setattr(options, name, value)
            options.__post_init__()
        return self

    def clone(self) -> Self:
        return copy.copy(self)._set()

    def deviceIterations(self, device_iterations: int) -> Self:
        """Split each call's batch into this many steps, run one after another."""
        return self._set(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Self:
        """Split each call's batch between this many replicas, run side by side."""
        return self._set(replication_factor=replication_factor)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Choose which device iterations' outputs a call returns."""
        if output_mode is not OutputMode.EveryN:
            output_return_period = 1
        return self._set(output_mode=output_mode, output_return_period=output_return_period)

    def defaultOutputMode(self) -> bool:
        """Whether the output mode is still `OutputMode.Default`."""
        return self.output_mode is OutputMode.Default

    def randomSeed(self, random_seed: int) -> Self:
        """Give the wrapper a random stream of its own, which starts from this seed."""
        return self._set(random_seed=random_seed)

    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> Self:
        return self._set(cache_dir=path)

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        """Accepted for PopTorch programs: the simulator always counts cycles."""
        return self

    def __getattr__(self, name: str) -> NoReturn:
        refuse_name("Options", name, OMITTED_OPTIONS, dir(Options))


class _ReadOnlyOptions(Options):
    """Options that refuse changes.

    It gives its class as `Options`, so that it compares equal to those and its copies can change.
    """

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type[Options]:  # type: ignore[override]
        return Options

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return replace(self).__reduce_ex__(protocol)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Error(FIXED_OPTIONS)


def read_only(options: Options) -> Options:
    fixed, copied = object.__new__(_ReadOnlyOptions), options.clone()
    if isinstance(copied.dynamic, dict):
        copied.dynamic = types.MappingProxyType(copied.dynamic)
    for item in fields(options):
        object.__setattr__(fixed, item.name, getattr(copied, item.name))
    return fixed


def _names(option: str, value: object, example: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(type(name) is str and name for name in value):
        raise Error(f"{option} takes a list of names, as [{example!r}], not {value!r}.")
    return tuple(value)


def _positive(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise Error(f"{name} must be a positive integer, not {value!r}.")
    return int(value)

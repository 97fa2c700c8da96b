"""The signatures, variants and entries that an engine holds, until `destroy()`."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from structio.errors import Error, TraceError
from structio.interrupts import raise_if_interrupted
from structio.runtime.entry import Entry
from structio.runtime.subject import Stage
from structio.runtime.variant import Rejected, Variant
from structio.signature.binding import Call
from structio.signature.compare import Signature
from structio.state.places import Place
from structio.state.weights import WeightStore
from structio.trace.conditions import Cause, Conditions, MissKind
from structio.trace.result import Trace
from structio.tree.structure import Structure

if TYPE_CHECKING:
    from structio.runtime.merging.merger import Merger

#: How many variants of one signature may differ in the same thing.
MAX_VARIANTS_PER_CAUSE = 16
#: How many variants are held in all, unless `max_signatures` asks for more.
MAX_VARIANTS = 128
#: How many entries a call tries before the slow path, and how many are kept for one variant.
_MAX_FAST, _MAX_ENTRIES = 32, 8
#: With a fallback, a refused signature is traced again after this many calls, in case the model has
#: changed.
_CALLS_BETWEEN_TRIES = 1000
_MAX_REFUSED = 1024


@dataclass(eq=False)
class Family:
    """The variants of one signature."""

    signature: Signature
    variants: list[Variant] = field(default_factory=list)
    #: Whether its traces follow numbers and sizes that vary.
    varying: bool = False
    #: Once the module has been split, this answers the calls in place of the variants.
    run_split: Stage | None = None
    #: With `merge_calls`, its entries run their variants through this.
    merger: "Merger | None" = None

    def find(
        self, call: Call, conditions: Conditions, failed: Sequence[Rejected]
    ) -> tuple[Variant | None, Cause | None]:
        """Return the latest variant that fits a call, or else why the closest one does not."""
        if self.run_split:
            return None, None
        tried = {failure.variant for failure in failed}
        causes = []

        def rank(variant: Variant) -> tuple[bool, int]:
            return variant.conditions.layouts != conditions.layouts, -variant.used

        # One that was saved with other strides needs a copy of the arguments, so it comes last.
        for variant in sorted(self.variants, key=rank):
            if variant not in tried:
                cause = variant.objection(call, conditions)
                if cause is None:
                    return variant, None
                causes.append(cause)
        return None, max(causes, key=lambda cause: cause.kind, default=None)

    def count_with_cause(self, cause: Cause) -> int:
        """Count the first variant, and those that were traced for this cause."""
        return sum(v.cause is None or v.cause.subject == cause.subject for v in self.variants)

    def has_other_weights(self, trace: Trace) -> bool:
        """Whether a trace uses weights that no variant does, as another adapter's would."""

        def weights(trace: Trace) -> set[int]:
            return {id(weight.obj) for weight in trace.weights if isinstance(weight, Place)}

        others = (variant.trace for variant in self.variants if variant.trace is not trace)
        return not trace.changes_model and weights(trace) not in map(weights, others)

    def check_limit(self, name: str, cause: Cause | None, dynamic: bool) -> None:
        """Refuse one more variant for a cause that has cost too many."""
        if cause is None or (dynamic and cause.kind is MissKind.SIZES):
            return
        if self.count_with_cause(cause) >= MAX_VARIANTS_PER_CAUSE:
            raise TraceError(
                f"{name} has been traced {MAX_VARIANTS_PER_CAUSE} times for these arguments, and "
                f"would be again, because {cause}.\n{cause.remedy}"
            )


class Cache:
    def __init__(self, limit: int | None, store: WeightStore) -> None:
        """`limit` is how many signatures it takes."""
        self.limit, self.store = limit, store
        self.families: list[Family] = []
        #: Every variant, with its entries.
        self.entries: dict[Variant, tuple[Entry, ...]] = {}
        #: The entries that calls try, most recently used first. It is replaced whole, so that
        #: calls can read it without a lock.
        self.fast: tuple[Entry, ...] = ()
        #: With a fallback, why tracing a signature failed, and how many more calls go untried.
        self._refused: dict[Structure, tuple[Error, int]] = {}

    def variants(self) -> list[Variant]:
        return list(self.entries)

    def family_for(self, signature: Signature) -> Family | None:
        """Return the signature's family, or else a new one if there is room for it."""
        for family in self.families:
            if family.signature.matches(signature):
                return family
        is_full = self.limit is not None and len(self.families) >= self.limit
        return None if is_full else Family(signature)

    def add(self, family: Family, variant: Variant) -> None:
        if len(self.entries) >= max(MAX_VARIANTS, self.limit or 0):
            self.drop(min(self.entries, key=lambda held: held.used))
        if family not in self.families:
            self.families.append(family)
        family.variants.append(variant)
        self.entries[variant] = ()

    def fill(self, variants: Sequence[Variant]) -> None:
        """Hold exactly these variants from a file, and refuse every other signature."""
        self.limit = len(variants)
        for variant in variants:
            signature = variant.conditions.signature
            self.add(self.family_for(signature) or Family(signature), variant)
        self.limit = len(self.families)

    def drop(self, variant: Variant) -> None:
        dropped = self.entries.pop(variant, ())
        self.fast = tuple(entry for entry in self.fast if entry not in dropped)
        for family in [family for family in self.families if variant in family.variants]:
            family.variants.remove(variant)
            if not family.variants and self.limit is None:
                self.families.remove(family)

    def remove_from_fast(self, family: Family) -> None:
        """Have the calls of a family take the slow path."""
        removed = {entry for variant in family.variants for entry in self.entries[variant]}
        self.fast = tuple(entry for entry in self.fast if entry not in removed)

    def keep(self, variant: Variant, entry: Entry) -> None:
        if variant in self.entries:
            self.entries[variant] = _to_front(entry, self.entries[variant], _MAX_ENTRIES)
            self.promote(entry)

    def promote(self, entry: Entry) -> None:
        self.fast = _to_front(entry, self.fast, _MAX_FAST)

    @contextlib.contextmanager
    def remembering_refusals(self, structure: Structure) -> Iterator[None]:
        """Raise at once what the block raised for these arguments, unless that is long ago."""
        error, left = self._refused.pop(structure, (None, 0))
        try:
            if error is not None and left:
                raise copy.copy(error)
            left = _CALLS_BETWEEN_TRIES
            yield
        except Error as failure:
            raise_if_interrupted()  # A refusal that an interrupt caused must not be remembered.
            self._refused[structure] = copy.copy(failure), left - 1
            if len(self._refused) > _MAX_REFUSED:
                del self._refused[next(iter(self._refused))]
            raise


class Lookup(NamedTuple):
    """A call, and what a cache holds for it: a variant to try, or else why there is none."""

    cache: Cache
    family: Family
    call: Call
    conditions: Conditions
    #: The runs that have failed for this call so far.
    failed: Sequence[Rejected]
    variant: Variant | None
    cause: Cause | None


def _to_front(entry: Entry, entries: tuple[Entry, ...], limit: int) -> tuple[Entry, ...]:
    return (entry, *(other for other in entries if other is not entry))[:limit]

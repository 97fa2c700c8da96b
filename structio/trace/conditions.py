"""The conditions of a call that a trace holds for, and the ways in which a call can miss them."""

import enum
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from structio.program.layout import arrangement, real_strides
from structio.signature.binding import Call, Leeway, Spelling
from structio.signature.compare import Signature
from structio.signature.varying import varying_dimensions
from structio.torch_private.dispatch import autocast_enabled
from structio.tree import kinds, weak
from structio.tree.structure import Structure


class MissKind(enum.IntEnum):
    """The ways in which a call can miss a variant, in the order in which they are tested."""

    STRUCTURE = enum.auto()
    STRIDES = enum.auto()
    SPELLING = enum.auto()
    MODES = enum.auto()
    SETTINGS = enum.auto()
    ARGUMENTS = enum.auto()
    STATE = enum.auto()
    SIZES = enum.auto()
    OVERLAP = enum.auto()
    BRANCH = enum.auto()
    VALUES = enum.auto()


class Cause(NamedTuple):
    """Why a variant does not serve a call."""

    #: How far the comparison got. The variant that gets furthest explains a new trace.
    kind: MissKind
    #: What differs. Variants are counted by this.
    subject: str
    detail: str
    remedy: str
    #: For a check, the path of the module that made it.
    module: str = ""

    def __str__(self) -> str:
        return f"{self.subject} {self.detail}"


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    if not autocast_enabled():
        return ()
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


#: A tensor's strides (its `arrangement` if its sizes vary), and whether it is a conjugate or a
#: negative view.
TensorLayout = tuple[tuple[int, ...], bool, bool]


def layouts_of(call: Call) -> tuple[TensorLayout, ...]:
    structure, varying = call.flat.structure, varying_dimensions(call.flat.structure)
    layouts = []
    for index, t in zip(structure.leaves, call.flat.tensors, strict=True):
        fixed = not varying[structure.same.get(index, index)]
        strides = real_strides(t.shape, t.stride()) if fixed else arrangement(t)
        layouts.append((strides, t.is_conj(), t.is_neg()))
    return tuple(layouts)


@dataclass(frozen=True, eq=False)
class Conditions:
    """What must be the same in a call as in the traced one, and can be told without the model."""

    signature: Signature
    layouts: tuple[TensorLayout, ...]
    autocast: tuple[tuple[str, torch.dtype], ...]
    #: None for a saved variant, which takes either.
    inference_mode: bool | None
    #: Which arguments are positional, and the keywords' order. None if the model cannot tell.
    spelling: Spelling | None

    @classmethod
    def of(cls, call: Call, sees_spelling: bool) -> "Conditions":
        return cls(
            Signature(call.flat.structure, call.positional),
            layouts_of(call),
            autocast_state(),
            torch.is_inference_mode_enabled(),
            call.spelling if sees_spelling or len(call.extras) > 1 else None,
        )

    @property
    def structure(self) -> Structure:
        return self.signature.structure

    @property
    def is_saved(self) -> bool:
        return self.inference_mode is None

    def differ(
        self, now: "Conditions", leeway: Leeway | None, any_strides: Collection[int]
    ) -> Cause | None:
        """Compare with another call of the same signature.

        Its spelling may differ within `leeway`, and so may the strides at the nodes `any_strides`.
        """
        alike = "Make that the same in every call."
        if self.structure != now.structure:
            return _structure_cause(self.structure, now.structure)
        for index, old, new in zip(self.structure.leaves, self.layouts, now.layouts, strict=True):
            if old != new and (index not in any_strides or old[1:] != new[1:]):
                subject = f"the strides of {self.structure.node_paths[index]}"
                return Cause(MissKind.STRIDES, subject, "differ", "Pass it as .contiguous().")
        traced, given = self.spelling, now.spelling
        if traced and traced != given and not (leeway and given and leeway.allows(traced, given)):
            detail = f"differ from {traced}, which a hook, decorator or **kwargs may tell"
            return Cause(MissKind.SPELLING, "the order and naming of the arguments", detail, alike)
        if self.autocast != now.autocast:
            return Cause(MissKind.MODES, "autocast", f"is now {dict(now.autocast) or 'off'}", alike)
        if self.inference_mode not in (None, now.inference_mode):
            return Cause(
                MissKind.MODES,
                "inference mode",
                f"is {'on' if now.inference_mode else 'off'}",
                alike,
            )
        return None


def _first_difference(old: Iterable[object], new: Iterable[object]) -> int:
    return next(i for i, (a, b) in enumerate(zip(old, new, strict=True)) if a != b)


def _structure_cause(old: Structure, new: Structure) -> Cause:
    if old.node_keys == new.node_keys:
        index = min(later for later, _ in old.same.items() ^ new.same.items())
        subject = f"which other argument is the same object as {old.node_paths[index]}"
        return Cause(MissKind.STRUCTURE, subject, "differs", "Pass separate objects.")
    index = _first_difference(old.node_keys, new.node_keys)
    path = old.node_paths[index] or "the keyword arguments"
    before, now = old.nodes[index], new.nodes[index]
    if before.form.cls in weak.MAKERS:
        words = f"what {path} points at", "differs", "Build the objects in one way."
    elif before.kind.split and before.kind is not now.kind:
        words = f"the registration of {path}", "is another", "Register it once."
    elif before.kind is kinds.PARSED and before.meta is not now.meta:
        words = f"the parser of {path}", "is another", "Register it once."
    else:
        words = f"the order of the keys of {path}", "differs", "Build it in one order."
    return Cause(MissKind.STRUCTURE, *words)

"""Cut the tie between a filled tensor and the one from which it only takes a shape or dtype."""

from structio.program.graph import Program, spec_of
from structio.program.passes.editing import Editor, arguments_of, aten, calls
from structio.program.sizes import varies

#: Each operation, with the value that it fills in, if that is not an argument.
_FILLS: dict[object, int | None] = {
    aten.full_like.default: None,
    aten.new_full.default: None,
    aten.new_ones.default: 1,
    aten.new_zeros.default: 0,
    aten.ones_like.default: 1,
    aten.zeros_like.default: 0,
}


def detach_factories(program: Program) -> None:
    """Rewrite `x.new_zeros(...)` and its like as `full`, so that masks built on them can fold."""
    for node in calls(program, _FILLS):
        spec, edit = spec_of(node), Editor(node)
        named = arguments_of(node)
        if "size" in named or (spec == spec.dense() and not varies(spec)):
            size = named["size"] if varies(spec) else spec.shape
            value = named.get("fill_value", _FILLS[node.target])
            options = {"dtype": spec.dtype, "device": spec.device}
            full = edit.compute(aten.full.default, list(size), value, **options)
            full.meta["spec"] = spec
            edit.replace(full)

"""Refuse, at compile time, what a device cannot run or hold."""

from collections.abc import Iterator

from torch import fx

from structio.errors import DeviceError
from structio.executors.simulator.planner import live_bytes
from structio.executors.simulator.profile import Profile, operation_name
from structio.executors.simulator.schedule import Schedule
from structio.program import CHECKS, Program, TensorSpec, origin_of, spec_of
from structio.report.units import dtype_text, size_text

_LISTED = 5


def describe(node: fx.Node) -> str:
    """Say which value this is, in the model's own terms."""
    if node.op == "placeholder":
        return str(node.meta.get("name", node.name))
    while not hasattr(node.target, "namespace"):
        (node,) = node.all_input_nodes
    return f"{operation_name(node.target)} at {origin_of(node)}"


def check_on_cpu(program: Program) -> None:
    for node in program.graph.nodes:
        spec = node.meta.get("spec")
        if isinstance(spec, TensorSpec) and spec.device.type != "cpu":
            raise DeviceError(
                f"The simulator runs on the CPU, but {describe(node)} is on {spec.device}. "
                "Move the model and its arguments there with .cpu()."
            )


def check_supported(schedule: Schedule, profile: Profile) -> None:
    faults = list(_faults(schedule, profile))
    if not faults:
        return
    # A conversion in mid-program is there only because of a float operation, so name that one.
    causes = [fault for fault in faults if not profile.leaves_to_host(fault[1].target)]
    nodes: dict[str, list[fx.Node]] = {}
    for fault, node in causes or faults:
        nodes.setdefault(fault, []).append(node)
    lines = [f"{profile.name} cannot run this model."]
    for fault, (first, *others) in nodes.items():
        more = f", and {len(others)} more" if others else ""
        lines.append(f"  {fault} at {origin_of(first)}{more}")
    raise DeviceError("\n".join([*lines, *_advice(schedule, profile)]))


def _faults(schedule: Schedule, profile: Profile) -> Iterator[tuple[str, fx.Node]]:
    for node, results in schedule.steps:
        name = operation_name(node.target)
        values = [*node.all_input_nodes, *(result for _, result in results)]
        lacking = [spec_of(v).dtype for v in values if not profile.holds(spec_of(v).dtype)]
        if lacking:
            yield f"Unsupported dtype {dtype_text(lacking[0])} in {name}", node
        elif node.target not in CHECKS and not profile.runs(node.target):
            yield f"Unsupported operation {name}", node
    made = {result for step in schedule.steps for _, result in step.results}
    for node in schedule.downloads:
        if schedule.places[node].owner not in made and not profile.holds(spec_of(node).dtype):
            yield f"Unsupported dtype {dtype_text(spec_of(node).dtype)} in an output", node


def _advice(schedule: Schedule, profile: Profile) -> Iterator[str]:
    held = profile.dtypes
    lacking = {spec_of(n).dtype for n in schedule.places if not profile.holds(spec_of(n).dtype)}
    if held is None or not lacking:
        return
    yield f"Its dtypes are {', '.join(map(dtype_text, held))}."
    if any(d.is_floating_point for d in held) or not any(d.is_floating_point for d in lacking):
        return
    if any(operation_name(n.target) == "structio.quantize" for n in schedule.program.operations):
        yield (
            "Quantization left the operations above in floating point. Replace them, or run them "
            "before or after the compiled model."
        )
    else:
        yield "It has no floating point. Quantize the model with Options(precision=Int8(samples))."


def check_fits(schedule: Schedule, profile: Profile) -> None:
    for name, memory in profile.memories.items():
        parts: dict[str, int] = {}
        tensors: list[fx.Node] = []
        if name == profile.weights_in:
            parts["weights"] = schedule.weight_bytes
            tensors += schedule.weights
        if name == profile.activations_in:
            parts["activations"] = schedule.arena.size
            tensors += _live_at_peak(schedule)
        needed = sum(parts.values())
        if needed <= memory.size:
            continue
        split = " and ".join(f"{size_text(size)} of {part}" for part, size in parts.items())
        lines = [
            f"The model does not fit in {profile.name}'s {name}: it needs {needed:,} bytes "
            f"({split}), and {memory.size:,} bytes ({size_text(memory.size)}) are available.",
            "The largest tensors that are live at the peak:",
        ]
        tensors.sort(key=lambda node: -schedule.places[node].nbytes)
        for place in (schedule.places[node] for node in tensors[:_LISTED]):
            kind = f"{dtype_text(place.dtype)}{list(place.shape)}"
            lines.append(f"  {size_text(place.nbytes):>9}  {kind}  {describe(place.owner)}")
        remedies = {
            "weights": "Weights shrink with a lower Options(precision=...).",
            "activations": "Activations shrink with smaller inputs, or with a batch that is "
            "split by Options().deviceIterations(n).",
        }
        raise DeviceError("\n".join([*lines, *(remedies[p] for p in parts if parts[p])]))


def _live_at_peak(schedule: Schedule) -> list[fx.Node]:
    buffers = schedule.buffers
    if not buffers:
        return []
    live = live_bytes(list(buffers.values()), 1 + max(b.last for b in buffers.values()))
    peak = live.index(max(live))
    return [node for node, buffer in buffers.items() if buffer.first <= peak <= buffer.last]

"""Record an operation that writes to its arguments, as one that computes the values and a store."""

from collections.abc import Sequence

import torch

from structio.errors import TraceError
from structio.program.graph import draws
from structio.torch_private.dispatch import aten, to_copy
from structio.torch_private.operators import Operator, argument_named, parameters_of, schema_of
from structio.trace.record.counterparts import out_of_place, written_parameters
from structio.trace.record.memory import External
from structio.trace.record.overlap import positions_in, refuse_overlaps
from structio.trace.record.tape import Args, Kwargs, examples, map_arguments, tensors_in
from structio.trace.sizes.composites import OperationSink

_FILLS = (aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)


def record(recorder: OperationSink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    if torch.Tag.inplace_view in op.tags:
        return _change_layout(recorder, op, args, kwargs)
    if op in _FILLS:
        target = _without_repeats(recorder, args[0])
        if op is aten.fill_.Tensor and target is not args[0]:  # Eager refuses this, like `copy_`.
            refuse_overlaps(recorder.memory, op, args, kwargs)
        _compute_and_store(recorder, op, (target, *args[1:]), kwargs)
        return args[0]
    refuse_overlaps(recorder.memory, op, args, kwargs)
    if op is aten.copy_.default:
        _store(recorder, args[0], args[1])
        return args[0]
    if op.overloadpacket is aten.bernoulli_:
        # It fills its operand in memory order, and its functional form fills a contiguous tensor.
        order, shape = recorder.sizes.order_in_memory(args[0]), [*recorder.sizes.shape(args[0])]

        def in_order(tensor: torch.Tensor) -> object:
            expanded = recorder.call(aten.expand.default, tensor, shape)
            return recorder.call(aten.permute.default, expanded, order)

        ordered = args if order == sorted(order) else map_arguments(args, torch.Tensor, in_order)
        _compute_and_store(recorder, op, ordered, kwargs)
        return args[0]
    return _compute_and_store(recorder, op, args, kwargs)


def _without_repeats(recorder: OperationSink, tensor: torch.Tensor) -> torch.Tensor:
    """Undo an `expand`. A fill gives every element one value, so it need write each only once."""
    for dim, (size, step) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1 and not step:
            tensor = recorder.call(aten.slice.Tensor, tensor, dim, 0, 1)
    return tensor


def _compute_and_store(recorder: OperationSink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    written = [argument_named(op, args, kwargs, name) for name in written_parameters(op)]
    functional = out_of_place(op)
    if functional is None:
        raise TraceError(
            f"calls {op}, which writes to an argument and has no functional form. "
            "Have it return its result instead"
        )
    names = parameters_of(functional)
    options = {key: value for key, value in kwargs.items() if key in names}
    takes_out = len(options) < len(kwargs)
    if draws(op, args, kwargs) and (takes_out or op is aten.normal_.default):
        _refuse_strided_draw(recorder, op, written[-1], takes_out)
    # The functional overload may lack a default that `op` has.
    positional = [a.name for a in schema_of(op).arguments if not a.kwarg_only]
    args = [argument_named(op, args, kwargs, name) for name in positional]
    if takes_out and "dtype" in names and options.get("dtype") is None:
        options["dtype"] = written[0].dtype
    computed = recorder.record(functional, args, options)
    results = computed if isinstance(computed, tuple) else (computed,)
    others, new_contents = results[: -len(written)], results[-len(written) :]
    for target, result in zip(tensors_in(written), tensors_in(new_contents), strict=True):
        if takes_out and not recorder.sizes.same_shape(target, result):
            recorder.call(aten.resize_.default, target, list(recorder.sizes.shape(result)))
        if target.shape != result.shape or not torch.can_cast(result.dtype, target.dtype):
            # Eager refuses this, so run it on copies to get eager's error.
            recorder.memory.tape.run(op, map_arguments(args, torch.Tensor, torch.clone), kwargs)
            raise TraceError(f"calls {op}, which changes the shape or dtype of its argument")
        _store(recorder, target, result)
    returned = _returned(op, args, kwargs, others)
    if len(returned) > 1:
        return tuple(returned)
    return returned[0] if returned else None


def _refuse_strided_draw(
    recorder: OperationSink, op: Operator, target: torch.Tensor, takes_out: bool
) -> None:
    """Refuse a target whose layout makes eager draw otherwise than the functional form would.

    That of `normal_` fills a clone, which is filled in another way if it has become contiguous.
    """
    order = recorder.sizes.order_in_memory(target)
    if not target.is_contiguous() and (takes_out or order == sorted(order)):
        raise TraceError(
            f"draws with {op.overloadpacket.__name__} into a tensor that is not contiguous. "
            "Draw a new tensor, and copy_ that"
        )


def _returned(op: Operator, args: Args, kwargs: Kwargs, others: Sequence[object]) -> list[object]:
    """List the results of `op`: each is an argument that it wrote, or the next of `others`."""
    schema, fresh = schema_of(op), iter(others)
    names = {frozenset(a.alias_info.before_set): a.name for a in schema.arguments if a.alias_info}
    return [
        argument_named(op, args, kwargs, names[frozenset(result.alias_info.before_set)])
        if result.alias_info
        else next(fresh)
        for result in schema.returns
    ]


def _store(
    recorder: OperationSink,
    target: torch.Tensor,
    values: torch.Tensor | complex,
    spread: bool = True,
) -> None:
    """Record `target.copy_(values)`. With `spread`, overlapping tensors see the write too."""
    memory = recorder.memory
    if not isinstance(values, torch.Tensor):
        values = recorder.call(aten.full_like.default, target, values)
    if (values.dtype, values.device) != (target.dtype, target.device):
        values = recorder.call(to_copy, values, dtype=target.dtype, device=target.device)
    if values.shape != target.shape:
        torch.empty_like(target, device="meta").copy_(values.to("meta"))  # For eager's error.
    if recorder.sizes.shape(values) != (shape := recorder.sizes.shape(target)):
        values = recorder.call(aten.expand.default, values, list(shape))
    external = memory.store(target, memory.current(values), memory.step_of(values))
    if external is not None and spread:
        for neighbour in memory.neighbours(external):
            _carry(recorder, external, neighbour)


def catch_up(recorder: OperationSink, external: External) -> None:
    """Show a tensor from outside, when it is first used, the writes to memory that it shares."""
    for neighbour in recorder.memory.neighbours(external):
        if neighbour.shadow is not None:
            _carry(recorder, neighbour, external)


def _carry(recorder: OperationSink, source: External, target: External) -> None:
    """Copy the elements that two overlapping tensors share from one to the other."""
    old, new = target.tensor, source.tensor
    recorder.memory.symbols.fix_all()
    found = positions_in(new, old)
    if found is None or old.dtype != new.dtype:
        raise TraceError(f"writes to {source.name}, which overlaps {target.name} of another dtype")
    shared = (found >= 0).view(old.shape)
    if not shared.any():
        return
    found = found.clamp(min=0)
    for constant in (found, shared):
        recorder.memory.add_constant(constant)
    flat = recorder.call(aten.clone.default, new, memory_format=torch.contiguous_format)
    taken = recorder.call(
        aten.index_select.default, recorder.call(aten.view.default, flat, [-1]), 0, found
    )
    taken = recorder.call(aten.view.default, taken, list(old.shape))
    _store(recorder, old, recorder.call(aten.where.self, shared, taken, old), spread=False)


def _change_layout(
    recorder: OperationSink, op: Operator, args: Args, kwargs: Kwargs
) -> torch.Tensor:
    """Record `t_`, `unsqueeze_`, `resize_` and their like, which leave the memory as it is."""
    memory = recorder.memory
    tensor: torch.Tensor = args[0]
    if op is aten.detach_.default:
        return tensor
    external = memory.externals.get(memory.value_of(tensor))
    if external is not None and external.tensor is tensor:
        name = op.overloadpacket.__name__
        raise TraceError(f"changes the layout of {external.name} with {name}. Make a view instead")
    before = tensor.detach()
    memory.assign(before, memory.value_of(tensor))
    if op in (aten.resize_.default, aten.resize_as_.default):
        shape = list(args[1].shape if op is aten.resize_as_.default else args[1])
        recorder.sizes.fix(args if tensor.numel() or op is aten.resize_as_.default else [tensor])
        if torch.Size(examples(shape)).numel() > tensor.numel():
            if tensor.numel():
                raise TraceError("grows a tensor with resize_. Make a new tensor instead")
            fresh = recorder.call(aten.new_empty.default, before, shape)
            memory.assign(tensor.set_(fresh), memory.value_of(fresh))
        else:
            recorder.sizes.fix(args)
            memory.add_view(memory.tape.run(op, args, kwargs), before, None)
    elif op.overloadpacket is not aten.set_ and (functional := out_of_place(op)):
        view = recorder.record(functional, (before, *args[1:]), kwargs)
        memory.assign(memory.tape.run(op, args, kwargs), memory.value_of(view))
    else:
        raise TraceError(f"calls {op}, which moves a tensor to other memory")
    return tensor

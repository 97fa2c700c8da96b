"""The cost of a whole call of a one-operation model, beside its peers.

python -m tests.benchmarks.calls [inputs] [outputs] [parsers] [scaling] [state] [generate]
"""

import gc
import sys
import tracemalloc
import warnings

import optree
import torch
from torch import nn

import structio
from tests.benchmarks.timing import duration, once, print_table, side_by_side
from tests.helpers import assert_same

SIZES = (2, 16, 128, 1024)


def nested(tensors):
    """A dict of lists of up to eight tensors. torch.jit.trace takes nothing less regular."""
    return {f"g{i:06}": list(tensors[i : i + 8]) for i in range(0, len(tensors), 8)}


def random_tensors(count):
    return [torch.randn(4) for _ in range(count)]


class ManyInputs(nn.Module):
    def forward(self, batch):
        return batch["g000000"][0] + batch["g000000"][1]


class ManyOutputs(nn.Module):
    def forward(self, x):
        rows = (x + 1).unbind()
        return {name: tuple(group) for name, group in nested(rows).items()}


class Box:
    def __init__(self, tensors):
        self.tensors = tensors


class BoxParser(structio.ICustomArgParser):
    def yieldTensors(self, struct):
        yield from struct.tensors

    def reconstruct(self, original_structure, tensor_iterator):
        return Box([next(tensor_iterator) for _ in original_structure.tensors])


class ManyBoxes(nn.Module):
    def forward(self, boxes):
        return boxes["g000000"].tensors[0] + boxes["g000000"].tensors[1]


def by_hand(example, run):
    """Flatten with optree, check structure, dtype, shape and device, and run the bare operation."""
    leaves, structure = optree.tree_flatten(example, namespace="calls")
    expected = [(leaf.dtype, leaf.shape, leaf.device) for leaf in leaves]

    def call(tree):
        leaves, found = optree.tree_flatten(tree, namespace="calls")
        if found != structure:
            raise TypeError("another structure")
        for leaf, (dtype, shape, device) in zip(leaves, expected):  # noqa: B905
            if leaf.dtype != dtype or leaf.shape != shape or leaf.device != device:
                raise TypeError("another tensor")
        return run(leaves)

    return call


def add_first_two(leaves):
    return leaves[0] + leaves[1]


def inputs(count):
    example = nested(random_tensors(count))
    return ManyInputs(), example, by_hand(example, add_first_two)


def outputs(count):
    model, example = ManyOutputs(), torch.randn(count, 4)
    structure = optree.tree_structure(model(example))
    return model, example, by_hand(example, lambda x: structure.unflatten((x[0] + 1).unbind()))


def parsers(count):
    example = {name: Box(group) for name, group in nested(random_tensors(count)).items()}
    return ManyBoxes(), example, by_hand(example, add_first_two)


def register_box():
    parts = (Box, lambda box: (box.tensors, None))
    structio.registerCustomArgParser(Box, BoxParser())
    optree.register_pytree_node(*parts, lambda _, found: Box(list(found)), namespace="calls")
    torch.utils._pytree.register_pytree_node(
        *parts,
        lambda found, _: Box(list(found)),
        flatten_with_keys_fn=lambda box: (
            [(torch.utils._pytree.SequenceKey(i), t) for i, t in enumerate(box.tensors)],
            None,
        ),
    )


def compare(case):
    rows = []
    for count in SIZES:
        model, example, manual = case(count)
        torch.compiler.reset()
        peers = {
            "structio": structio.inferenceModel(model),
            "torch.export": torch.export.export(model, (example,)).module(),
            "torch.compile": torch.compile(model),
            "optree by hand": manual,
        }
        if case is not parsers:  # It takes no objects.
            peers["jit.trace"] = torch.jit.trace(model, (example,), strict=False)
        for peer in peers.values():
            assert_same(optree.tree_leaves(peer(example)), optree.tree_leaves(model(example)))
        times = side_by_side({n: lambda p=p, x=example: p(x) for n, p in peers.items()}, 0.25)
        ours = times.pop("structio")
        rows.append(
            [count, duration(ours), *(f"{duration(t)} ({t / ours:.1f}x)" for t in times.values())]
        )
    print_table([f"Tensors in {case.__name__}", "structio", *times], rows)


def scaling():
    """Time and memory per leaf, for a model that returns every leaf that it is given."""
    rows = []
    for count in (1_000, 10_000, 100_000):
        example = nested(random_tensors(count))

        def wrapped():
            return structio.inferenceModel(
                lambda batch: (batch["g000000"][0] + 1, list(batch.values()))
            )

        compiled = wrapped()
        first, _ = once(lambda: compiled(example))  # noqa: B023
        later = side_by_side({"": lambda: compiled(example)}, 0.2)[""]  # noqa: B023
        gc.collect()
        tracemalloc.start()
        wrapped()(example)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append(
            [
                f"{count:,}",
                duration(first / count),
                f"{later / count * 1e9:.0f} ns",
                f"{peak / count:,.0f} B",
            ]
        )
    print_table(
        ["Leaves", "First call, per leaf", "Later call, per leaf", "Peak memory, per leaf"], rows
    )


def state():
    """The checks on a model's state and weights, against one eager call."""
    import torchvision

    from tests.models import MODELS, text_calls

    rows = []
    for name, model, args, kwargs in (
        (
            "MobileNetV2",
            torchvision.models.mobilenet_v2().eval(),
            [torch.randn(1, 3, 224, 224)],
            {},
        ),
        ("MiniLM", MODELS["minilm"](True)[0], [], text_calls(1, 16)[0][1]),
    ):
        compiled = structio.inferenceModel(model)
        compiled(*args, **kwargs)
        (variant,) = compiled._pipeline.variants()

        def checks(variant=variant):
            assert variant.trace.state.unchanged()
            assert not variant.weights.changed()

        alone = side_by_side({"": checks}, 0.2)[""]
        eager = side_by_side({"": lambda m=model, a=args, k=kwargs: m(*a, **k)})[""]
        rows.append([name, duration(alone), duration(eager), f"{alone / eager:.1%}"])
    print_table(["Model", "Checks", "Eager call", "Share"], rows)


def generate():
    """The first `generate` of a pretrained model, in seconds and in eager's time for a token."""
    import transformers

    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.arange(1000, 1012)[None]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def seconds(runner, count):
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        mask = torch.ones_like(prompt)
        return once(lambda: runner.generate(prompt, attention_mask=mask, **settings))[0]

    seconds(model, 3)
    token = (seconds(model, 31) - seconds(model, 1)) / 30
    gc.collect()
    first = seconds(structio.inferenceModel(model, structio.Options(dynamic=True)), 3)
    row = [duration(token), duration(first), f"{first / token:.0f}"]
    print_table(["An eager token", "First three tokens", "In eager tokens"], [row])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    register_box()
    with torch.no_grad():
        for name in sys.argv[1:] or ["inputs", "outputs", "parsers", "scaling", "state"]:
            chosen = globals()[name]
            compare(chosen) if chosen in (inputs, outputs, parsers) else chosen()
            print()

"""The time from a model to a file, and that of a run of an ONNX file, beside torch's exporters.

python -m tests.benchmarks.export [mobilenet_v2] [pretrained_minilm] [decoder_step]
python -m tests.benchmarks.export --runs [minilm] [any of torchvision's classifiers]

Imports are left out: each exporter has first written a file of a small model.
"""

import copy
import functools
import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch
import torchvision

import structio
from tests.benchmarks.timing import duration, once, print_table, side_by_side
from tests.exporting import test_real_models as cases


def with_structio(path, model, dynamic, call):
    compiled = structio.inferenceModel(model, structio.Options(dynamic=dynamic))
    structio.export(compiled, **call).save(path)


def with_torch(path, model, dynamic, call):
    sizes = {name: dynamic.get(name) for name in call} if dynamic else None
    if path.suffix == ".onnx":
        torch.onnx.export(model, (), path, kwargs=call, dynamic_shapes=sizes, verbose=False)
    else:
        torch.export.save(torch.export.export(model, (), call, dynamic_shapes=sizes), path)


COLUMNS = {
    "structio, .onnx": (with_structio, ".onnx"),
    "torch.onnx.export": (with_torch, ".onnx"),
    "structio, .pt2": (with_structio, ".pt2"),
    "torch.export": (with_torch, ".pt2"),
}


def row(folder, model, dynamic, call):
    for export, suffix in COLUMNS.values():
        try:
            path = Path(folder, f"model{suffix}")
            yield duration(once(export, path, model, dynamic, copy.deepcopy(call))[0])
        except Exception:
            if export is with_structio:
                raise
            yield "refuses"


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        small = torch.nn.Linear(2, 2).eval()
        list(row(folder, small, {"input": {0: torch.export.Dim("n")}}, {"input": torch.ones(3, 2)}))
        rows = []
        for name in names or ["mobilenet_v2", "pretrained_minilm", "decoder_step"]:
            model, dynamic, calls, _ = getattr(cases, name)()
            # The second call has no size of 1, which torch's exporters would fix.
            rows.append([name, *row(folder, model, dynamic, calls[1])])
    print_table(["Model", *COLUMNS], rows)


def example(name):
    """Return a model, a call with two rows, and the dimensions of its tensors that may vary."""
    if name != "minilm":
        return (
            torchvision.models.get_model(name).eval(),
            {"x": torch.randn(2, 3, 224, 224)},
            (0, 2, 3),
        )
    mask = (torch.arange(64) < torch.tensor([[60], [64]])).long()
    call = {"input_ids": torch.randint(999, (2, 64)), "attention_mask": mask}
    return cases.pretrained_minilm()[0], call, (0, 1)


def run_times(folder, name, vary):
    (model, call, dims), runs = example(name), {}
    dynamic = vary and {key: dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for key in call}
    feeds = {key: x[: 1 if vary else 2].numpy() for key, x in call.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for export in (with_structio, with_torch):
        export(path := Path(folder, f"{export.__name__}.onnx"), model, dynamic, call)
        session = onnxruntime.InferenceSession(path, options)
        runs[export] = functools.partial(session.run, None, feeds)
    ours, theirs = side_by_side(runs, seconds=4, rounds=100).values()
    return duration(ours), duration(theirs), f"{ours / theirs:.2f}"


def compare_runs(names):
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            [name, kind, *run_times(folder, name, kind == "vary")]
            for name in names or "resnet18 efficientnet_b0 mobilenet_v3_small minilm".split()
            for kind in ("fixed", "vary")
        ]
    print_table(["Model", "Sizes", "structio", "torch.onnx.export", "Ratio"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--runs"]:
        compare_runs(sys.argv[2:])
    else:
        main(sys.argv[1:])

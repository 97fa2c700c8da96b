"""The time from a model to a file, and that of a run of an ONNX file, beside torch's exporters.

python -m tests.benchmarks.export [mobilenet_v2] [pretrained_minilm] [decoder_step]
python -m tests.benchmarks.export --runs [any of torchvision's classifiers]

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


def run_times(folder, name, dynamic):
    model, x, runs = torchvision.models.get_model(name).eval(), torch.randn(2, 3, 224, 224), {}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for export in (with_structio, with_torch):
        export(path := Path(folder, f"{export.__name__}.onnx"), model, dynamic, {"x": x})
        session = onnxruntime.InferenceSession(path, options)
        runs[export] = functools.partial(session.run, None, {"x": x[: 1 if dynamic else 2].numpy()})
    ours, theirs = side_by_side(runs).values()
    return duration(ours), duration(theirs), f"{ours / theirs:.2f}"


def compare_runs(names):
    sizes = {"fixed": False, "vary": {"x": dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)}}
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            [name, kind, *run_times(folder, name, dynamic)]
            for name in names or ["squeezenet1_1", "resnet18", "efficientnet_b0"]
            for kind, dynamic in sizes.items()
        ]
    print_table(["Model", "Sizes", "structio", "torch.onnx.export", "Ratio"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--runs"]:
        compare_runs(sys.argv[2:])
    else:
        main(sys.argv[1:])

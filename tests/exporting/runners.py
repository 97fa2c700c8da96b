"""Run exported files as their users would. Nothing here imports structio.

As a script, it runs the files of a job that `in_another_process` has written.
"""

import subprocess
import sys
from pathlib import Path

import torch


def open_file(path):
    """Return a function from a file's inputs to its outputs, on its real runtime."""
    path = str(path)
    if path.endswith(".pt2"):
        module = torch.export.load(path).module()
        return lambda inputs: list(module(*inputs))
    if path.endswith(".pte"):
        from executorch.runtime import Runtime

        program = Runtime.get().load_program(path)
        return lambda inputs: list(program.load_method("forward").execute(list(inputs)))
    import onnx
    import onnxruntime

    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)

    def run(inputs):
        feeds = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feeds)]

    return run


def in_another_process(folder, jobs):
    """`jobs` gives lists of inputs by file. Return the outputs of each, or its error's text."""
    job = Path(folder) / "job.pt"
    torch.save({str(path): calls for path, calls in jobs.items()}, job)
    done = subprocess.run([sys.executable, __file__, job], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(jobs, torch.load(job), strict=True))


def _outcome(run, inputs):
    try:
        return run(inputs)
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    sys.modules["structio"] = sys.modules["transformers"] = None
    outcomes = []
    for path, calls in torch.load(sys.argv[1]).items():
        run = open_file(path)
        outcomes.append([_outcome(run, inputs) for inputs in calls])
    torch.save(outcomes, sys.argv[1])

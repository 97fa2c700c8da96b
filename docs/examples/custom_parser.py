"""Pass an object that cannot be taken apart by its attributes."""

import threading

import torch

import structio


class Window:
    """Readings that several threads share. The lock is what structio cannot copy."""

    def __init__(self, readings, gain):
        self.readings, self.gain = readings, gain
        self.lock = threading.Lock()


class WindowParser(structio.ICustomArgParser):
    def yieldTensors(self, struct):
        yield struct.readings

    def reconstruct(self, original_structure, tensor_iterator):
        return Window(next(tensor_iterator), original_structure.gain)


def smooth(window):
    with window.lock:
        return Window(window.readings.cumsum(0) * window.gain, 1.0)


compiled = structio.inferenceModel(smooth)
try:
    compiled(Window(torch.ones(3), 0.5))
except structio.SignatureError as error:
    print(error)

structio.registerCustomArgParser(Window, WindowParser())
for readings in (torch.ones(3), torch.arange(3.0)):
    result = compiled(Window(readings, 0.5))
    torch.testing.assert_close(result.readings, readings.cumsum(0) * 0.5)
    print(result.readings)

# A field that is not a tensor is a part of the signature.
print(compiled.explain(Window(readings, 2.0)))

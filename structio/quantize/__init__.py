"""From a float `Program` to an int8 one, in front of any executor.

For `Int8(samples)`, `selection` picks the nodes that run in int8, `calibration` finds their
tensors' ranges, and `convert` writes the program of `structio.ops.quantized` operations.
"""

from structio.quantize.calibration import Calibration, Sample, identity_of
from structio.quantize.convert import convert, quantize_program
from structio.quantize.grid import WeightFormat

__all__ = ["Calibration", "Sample", "WeightFormat", "convert", "identity_of", "quantize_program"]

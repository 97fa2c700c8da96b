"""Write a quantized Program as a TFLite file, which is what Arm's compiler reads.

The file has the program's layers, shapes and int8 weights, which decide its time. Zero points,
clamps and the side on which padding falls cost nothing and are left out, so it is not for running.
"""

import importlib

import flatbuffers
import numpy as np
import torch

from structio.ops import quantized as q
from structio.program import spec_of

aten = torch.ops.aten


def schema(name):
    """Return one of the modules that Vela ships, generated from TFLite's schema."""
    return importlib.import_module(f"ethosu.vela.tflite.{name}")


def constant(enum, name):
    return getattr(getattr(schema(enum), enum), name)


def channels_last(shape):
    return [shape[0], *shape[2:], shape[1]] if len(shape) == 4 else list(shape)


class Writer:
    def __init__(self):
        self.builder = flatbuffers.Builder(1 << 20)
        self.buffers = [self.table("Buffer")]
        self.tensors, self.operators, self.codes = [], [], []

    def table(self, kind, **fields):
        module = schema(kind)
        values = {name: self.field(value) for name, value in fields.items()}
        module.Start(self.builder)
        for name, value in values.items():
            getattr(module, f"Add{name}")(self.builder, value)
        return module.End(self.builder)

    def field(self, value):
        if isinstance(value, np.ndarray):
            return self.builder.CreateNumpyVector(value)
        if isinstance(value, str):
            return self.builder.CreateString(value)
        if isinstance(value, list):
            self.builder.StartVector(4, len(value), 4)
            for table in reversed(value):
                self.builder.PrependUOffsetTRelative(table)
            return self.builder.EndVector()
        return value

    def tensor(self, shape, data=None, scales=(1.0,), axis=0, name=""):
        if data is not None:
            raw = data.contiguous().numpy().reshape(-1).view(np.uint8)
            self.buffers.append(self.table("Buffer", Data=raw))
        quantization = self.table(
            "QuantizationParameters",
            Scale=np.asarray(scales, np.float32),
            ZeroPoint=np.zeros(len(scales), np.int64),
            QuantizedDimension=axis,
        )
        wide = data is not None and data.dtype == torch.int32
        self.tensors.append(
            self.table(
                "Tensor",
                Shape=np.int32(shape),
                Type=constant("TensorType", "INT32" if wide else "INT8"),
                Buffer=0 if data is None else len(self.buffers) - 1,
                Name=name or f"tensor{len(self.tensors)}",
                Quantization=quantization,
            )
        )
        return len(self.tensors) - 1

    def operator(self, output, name, inputs, kind, options):
        code = constant("BuiltinOperator", name)
        self.codes.append(
            self.table("OperatorCode", DeprecatedBuiltinCode=code, BuiltinCode=code, Version=1)
        )
        self.operators.append(
            self.table(
                "Operator",
                OpcodeIndex=len(self.codes) - 1,
                Inputs=np.int32(inputs),
                Outputs=np.int32([output]),
                BuiltinOptionsType=constant("BuiltinOptions", kind),
                BuiltinOptions=self.table(kind, **options),
            )
        )

    def finish(self, inputs, outputs):
        graph = self.table(
            "SubGraph",
            Tensors=self.tensors,
            Inputs=np.int32(inputs),
            Outputs=np.int32(outputs),
            Operators=self.operators,
            Name="main",
        )
        model = self.table(
            "Model", Version=3, OperatorCodes=self.codes, Subgraphs=[graph], Buffers=self.buffers
        )
        self.builder.Finish(model, b"TFL3")
        return self.builder.Output()

    def layer(self, weight, bias, multiplier, axis=0):
        scales = (multiplier * q.MULTIPLIER_UNIT).tolist()
        return self.tensor(weight.shape, weight, scales, axis), self.tensor(
            bias.shape, bias, scales
        )

    def integers(self, values):
        return self.tensor([len(values)], torch.tensor(values, dtype=torch.int32))


def window(stride, padding):
    kind = constant("Padding", "SAME" if any(padding) else "VALID")
    return {"Padding": kind, "StrideH": stride[0], "StrideW": stride[1]}


def conv2d(writer, shape, x, weight, bias, multiplier, stride, padding, dilation, groups, *_):
    options = window(stride, padding)
    options |= {"DilationHFactor": dilation[0], "DilationWFactor": dilation[1]}
    if groups == 1:
        operands = writer.layer(weight.permute(0, 2, 3, 1), bias, multiplier)
        return "CONV_2D", [x, *operands], "Conv2DOptions", options
    operands = writer.layer(weight.permute(1, 2, 3, 0), bias, multiplier, axis=3)
    options["DepthMultiplier"] = len(weight) // groups
    return "DEPTHWISE_CONV_2D", [x, *operands], "DepthwiseConv2DOptions", options


def linear(writer, shape, x, weight, bias, multiplier, *_):
    operands = writer.layer(weight, bias, multiplier)
    return "FULLY_CONNECTED", [x, *operands], "FullyConnectedOptions", {}


def add(writer, shape, a, b, *_):
    return "ADD", [a, b], "AddOptions", {}


def mean(writer, shape, x, dims, keepdim, *_):
    assert sorted(dim % 4 for dim in dims) == [2, 3], "only a mean over the image is written"
    return "MEAN", [x, writer.integers([1, 2])], "ReducerOptions", {"KeepDims": keepdim}


def max_pool2d(writer, shape, x, kernel, stride, padding, *_):
    options = window(stride, padding) | {"FilterHeight": kernel[0], "FilterWidth": kernel[1]}
    return "MAX_POOL_2D", [x], "Pool2DOptions", options


def reshape(writer, shape, x, *_):
    return "RESHAPE", [x, writer.integers(shape)], "ReshapeOptions", {"NewShape": np.int32(shape)}


OPERATORS = {
    q.conv2d: conv2d,
    q.linear: linear,
    q.add: add,
    q.mean: mean,
    q.max_pool2d: max_pool2d,
    aten.reshape.default: reshape,
}


def to_tflite(program, weights):
    """Return the file's bytes. Quantizing and dequantizing are the host's, and are left out."""
    writer, inputs, outputs = Writer(), [], []
    values = dict(zip(program.weights, weights, strict=True))
    for node in program.operations:
        if node.target is q.dequantize:
            outputs.append(values[node.args[0]])
            continue
        shape = channels_last(spec_of(node).shape)
        values[node] = writer.tensor(shape, name=node.name)
        if node.target is q.quantize:
            inputs.append(values[node])
        else:
            arguments = torch.fx.node.map_arg(node.args, values.__getitem__)
            writer.operator(values[node], *OPERATORS[node.target](writer, shape, *arguments))
    return writer.finish(inputs, outputs)

"""The description of a file's inputs and outputs, which each format keeps beside its program."""

import json
from typing import Any

from torch import fx

from structio.exporting.interface import Interface
from structio.program import spec_of
from structio.program.sizes import varies

#: The name under which a file keeps it.
DESCRIPTION = "structio"


def describe(paths: list[Interface]) -> str:
    """List the inputs and outputs in JSON. A size that varies is its name, or else null."""
    interface = paths[0]
    names = interface.size_names()

    def entry(name: str, node: fx.Node) -> dict[str, Any]:
        dtype, shape, *_ = spec_of(node)
        sizes = [names.get(size) if varies(size) else size for size in shape]
        return {"name": name, "dtype": str(dtype).removeprefix("torch."), "shape": sizes}

    declared = (size for dims in interface.dims for size in dims.values() if size.name)
    return json.dumps(
        {
            "inputs": [*map(entry, interface.input_names, interface.program.inputs)],
            "outputs": [*map(entry, interface.output_names, interface.program.outputs)],
            "sizes": {size.name: {"min": size.low, "max": size.high} for size in declared},
            "updates": interface.updates,
        }
    )

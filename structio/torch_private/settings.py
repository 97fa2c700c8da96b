"""The getters of torch's settings that take arguments."""

import itertools
from typing import Any

_PRECISIONS = list(
    itertools.product(("generic", "cuda", "mkldnn"), ("all", "matmul", "conv", "rnn"))
)


def arguments_for(getter: Any) -> list[tuple[str, ...]]:
    """List the ways in which to call a getter, to learn all that it could have told."""
    return [*_PRECISIONS] if getter.__name__ == "_get_fp32_precision_getter" else [()]

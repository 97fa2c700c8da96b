"""A tensor's text is a read of its value, unless it is only printed."""

import contextlib
import dataclasses
import io
import logging
import pprint
import sys
import warnings

import pytest
import torch

from structio import inferenceModel
from tests.helpers import assert_same

logger = logging.getLogger("user")
VERBOSE = False
TEMPLATE = "%s %s"


@dataclasses.dataclass
class Pair:
    first: torch.Tensor


def describe(x):
    return "x is " + str(x)


def report(*parts, **options):
    print("model:", *parts, **options)


def by_way_of_variables(x):
    text = f"{x}"
    message = f"[{text}] {x.sum():.1f}"
    if VERBOSE:
        logger.info(message)
    print(message.upper(), "loud" if VERBOSE else "quiet")


PRINTS = {
    "tensor": lambda x: print(x),
    "f-string": lambda x: print(f"{x} and {x[0]!r}", end="\n"),
    "str": lambda x: print("x: " + str(x), repr(x)),
    "percent": lambda x: print("%s %s" % (str(x), x)),  # noqa: UP031
    "text beside a tensor": lambda x: print(TEMPLATE % (str(x), x)),
    "format": lambda x: print("{} {}".format(x, x[0])),  # noqa: UP032
    "join": lambda x: print(", ".join(str(item) for item in x)),
    "logger": lambda x: logger.warning("%s", x),
    "silent logger": lambda x: logger.debug(f"{x}"),
    "warning": lambda x: warnings.warn(f"odd {x}", stacklevel=1),
    "stderr": lambda x: sys.stderr.write(f"{x}\n"),
    "pformat": lambda x: print(pprint.pformat({"x": x})),
    "object": lambda x: print(Pair(x)),
    "returned": lambda x: print(describe(x)),
    "helper": lambda x: report(f"{x}"),
    "variables": by_way_of_variables,
}


@pytest.mark.filterwarnings("ignore:odd")
@pytest.mark.parametrize("name", PRINTS)
def test_printed_text_is_no_read(name):
    def model(x):
        PRINTS[name](x)
        return x + 1

    def statement(x):
        print(f"{x}")
        return x

    compiled = inferenceModel(lambda x: statement(model(x)))
    for _ in range(3):
        assert_same(compiled(x := torch.randn(2)), x + 1)
    assert compiled.cache_info().traces == 1


def beside_a_print(x):
    label = f"{x}"
    print("looking up")
    return {"1": 10, "2": 20}[label]


def printed_too(x):
    label = f"{x}"
    print(label)
    return 10 if label == "1" else 20


def into_a_buffer(x):
    buffer = io.StringIO()
    print(x, file=buffer)
    return buffer.getvalue()


def redirected(x):
    with contextlib.redirect_stdout(io.StringIO()) as buffer:
        print(f"{x}")
    return buffer.getvalue()


def in_a_closure(x):
    text = f"{x}"
    print(text)
    return (lambda: text)()


def through_locals(x):
    text = f"{x}"
    print(text)
    return locals()["text"]


def as_a_sorting_key(x):
    items = [x, 3 - x]
    items.sort(key=str)
    return items[0]


def appended(x):
    found = []
    found.append(f"{x}")
    return found


def added_in_place(x):
    found = alias = []
    found += [f"{x}"]
    return alias


READS = [
    *(beside_a_print, printed_too, into_a_buffer, redirected, in_a_closure, through_locals),
    *(as_a_sorting_key, appended, added_in_place, describe),
    lambda x: int(f"{x}"),
    lambda x: torch.ones(1) * float(f"{x}"),
    lambda x: pprint.pformat(x),
    lambda x: print(text := f"{x}") or text,
    lambda x: Pair(f"{x}"),
    lambda x: list(map(str, [x])),
]


@pytest.mark.parametrize("model", READS)
def test_any_other_use_is_a_read(model):
    compiled = inferenceModel(model)
    for value in (1, 2, 1):
        assert_same(compiled(torch.tensor(value)), model(torch.tensor(value)))

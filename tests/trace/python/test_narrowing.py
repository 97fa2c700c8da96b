"""Which of a module's attributes a call sets without ever reading their old values."""

import contextlib

import pytest
import torch

import structio
from tests.helpers import Fn


def only_set(self, x):
    last = x * 2
    self.last = last
    return x


def set_on_both_sides(self, x):
    if x.dim():
        self.last = x * 2
    else:
        self.last = x
    return self.last + 1


def set_on_one_side(self, x):
    if x.dim():
        self.last = x * 2
    return self.last + 1


def read_first(self, x):
    y = x if self.last is None else self.last
    self.last = x * 2
    return y


def read_in_a_loop(self, x):
    for step in range(2):
        x = x + self.last if step > x.sum() else x
        self.last = x * 2
    return x


def set_unless_it_raises(self, x):
    with contextlib.suppress(IndexError):
        self.last = x[0]
    return self.last


def read_by_name(self, x):
    y = x if getattr(self, "la" + "ST".lower()) is None else -x
    self.last = x * 2
    return y


def read_elsewhere(self, x):
    y = (lambda module: x if module.last is None else -x)(self)
    self.last = x * 2
    return y + self.last


def read_from_a_table(self, x):
    y = x * sum(value is None for value in vars(self).values())
    self.last = x * 2
    return y


def read_by_a_format(self, x):
    y = x * len("It was {0.last}".format(self))  # noqa: UP030, UP032
    self.last = x * 2
    return y


def added_to(self, x):
    if x.dim() > 1:
        self.last = x * 2
    if not x.dim():
        self.last += 1
    self.last = x * 2
    return x + 1


def set_and_added_to(self, x):
    """Keep the last result."""
    self.last = x * 2
    self.last += 1
    return self.last * 2


UNSEEN = [only_set, set_on_both_sides, set_and_added_to]
SEEN = [set_on_one_side, read_first, read_in_a_loop, set_unless_it_raises, read_by_name]
SEEN += [read_elsewhere, read_from_a_table, read_by_a_format, added_to]


@pytest.mark.parametrize("body", [*UNSEEN, *SEEN])
def test_an_attribute_is_overwritten_only_if_no_call_can_see_its_old_value(body):
    engine = structio.inferenceModel(model := Fn(body, last=None))._pipeline.engine
    trace = engine.prepare((torch.ones(2),), {}).trace
    assert [place.obj for place in trace.overwritten] == [model] * (body in UNSEEN)

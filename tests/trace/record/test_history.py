"""Derivatives, inside the model and around it."""

import pytest
import torch
from torch import func, nn, randn
from torch.autograd import forward_ad, functional

from structio import TraceError, inferenceModel
from tests.helpers import Fn, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")


class Square(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * x)
    backward = staticmethod(lambda ctx, gradient: gradient)


def force_if_possible(f, x):
    with torch.enable_grad():
        energy = f(x := x.detach().requires_grad_()).sum()
        return torch.autograd.grad(energy, x) if energy.requires_grad else x * 0


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent


DERIVATIVES = {
    "jacobian": functional.jacobian,
    "jacobian with a graph": lambda f, x: functional.jacobian(f, x, create_graph=True),
    "jacobian, forward": lambda f, x: functional.jacobian(f, x, False, False, True, "forward-mode"),
    "custom function": lambda f, x: functional.jacobian(Square.apply, x),
    "vjp": lambda f, x: functional.vjp(f, x, x),
    "jvp": lambda f, x: functional.jvp(f, x, x),
    "hessian": lambda f, x: functional.hessian(lambda x: f(x).sum(), x),
    "func.grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "func.jvp": lambda f, x: func.jvp(f, (x,), (x,)),
    "func.jacrev": lambda f, x: func.jacrev(f)(x),
    "func.vmap of grad": lambda f, x: func.vmap(func.grad(torch.sin))(x),
    "guarded": force_if_possible,
    "dual": dual,
}


@pytest.mark.parametrize("derive", DERIVATIVES.values(), ids=DERIVATIVES)
def test_derivative_inside_the_model_is_refused(derive):
    model = Fn(lambda m, x: derive(m.net, x), net=nn.Linear(3, 3))
    with torch.no_grad(), pytest.raises(TraceError, match=r"test_history.py:\d+ .*inference only"):
        inferenceModel(model)(randn(3))


def test_vmap_alone_is_traced():
    model = Fn(lambda m, x: func.vmap(lambda row: m.net(row).dot(row))(x), net=nn.Linear(3, 3))
    compiled = inferenceModel(model)
    for x in randn(2, 4, 3):
        assert_same(compiled(x), model(x).detach())


def test_computed_tensors_require_gradients_where_eager_says_so():
    def body(m, x):
        y, filled = m.net(x), torch.zeros(3)
        filled[0] = y[0]
        if y.requires_grad:
            y.retain_grad(), y.register_hook(print).remove()
        tensors = x + 1, y, y.t(), y.detach(), y.data, y.argmax(), x.view_as(y), filled
        return [t.requires_grad for t in (*tensors, torch.ones_like(y))]

    model = Fn(body, net=nn.Linear(3, 3))
    compiled = inferenceModel(model)
    for mode in (torch.no_grad, torch.enable_grad):
        for trainable in (True, False):
            model.requires_grad_(trainable)
            for x in (randn(3), randn(3, requires_grad=True)):
                with mode():
                    assert compiled(x) == model(x) or (mode is torch.no_grad and x.requires_grad)


def test_graph_is_shown_only_where_there_is_none():
    compiled = inferenceModel(Fn(lambda m, x: m.net(x).grad_fn is None, net=nn.Linear(3, 3)))
    with torch.no_grad():
        assert compiled(randn(3)) is True
    with pytest.raises(TraceError, match="autograd history"):
        compiled(randn(3))


@pytest.mark.parametrize("warm", [False, True])
def test_tangents_from_outside_are_refused(warm):
    model, x = Fn(lambda m, x: x * m.gain, gain=randn(3)), randn(3)
    compiled = inferenceModel(model)
    if warm:
        compiled(x)
    with forward_ad.dual_level():
        with pytest.raises(TraceError, match="An argument has a forward-mode tangent"):
            compiled(forward_ad.make_dual(x, x))
        assert_same(compiled(x), model(x))
        model.gain = forward_ad.make_dual(model.gain, x)
        with pytest.raises(TraceError, match=r"model\.gain has a forward-mode tangent"):
            compiled(x)

"""Replay of CUDA graphs. Without a GPU, a stand-in for the graph checks the copies around it."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

from structio.executors.host import cuda_graph
from tests.program.passes.tracing import spied

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def step(x, cache):
    for _ in range(4):
        x = x.sin() + 1
    cache[0] += x
    return cache.sum(0)


@needs_cuda
def test_outputs_of_a_replay_belong_to_the_caller_and_follow_the_weights():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(5))).cuda()
    compiled, spy = spied(model)
    inputs = torch.randn(4, 2, 8, device="cuda").unbind()
    torch.testing.assert_close(list(map(compiled, inputs)), list(map(model, inputs)))
    assert spy.run._recording is not None
    model[0][0].weight.data.neg_()
    torch.testing.assert_close(compiled(inputs[0]), model(inputs[0]))


@needs_cuda
def test_a_replay_writes_to_whichever_cache_it_is_given():
    compiled, _ = spied(step)
    ours, theirs = ([torch.zeros(3, 4, device="cuda") for _ in range(2)] for _ in range(2))
    for which in (0, 0, 1, 0):
        x = torch.randn(4, device="cuda")
        torch.testing.assert_close(compiled(x, ours[which]), step(x, theirs[which]))
    torch.testing.assert_close(ours, theirs)


def test_copies_around_a_recording():
    class Graph:
        replays = 0

        def replay(self):
            self.replays += 1
            for fixed, value in zip(self.outputs, spy.run(*self.inputs), strict=True):
                fixed.copy_(value)

    def run(*inputs):
        if not cuda.capturing:
            return spy.run(*inputs)
        # A capture launches nothing, and gives the tensors that replays will fill.
        graph.inputs, graph.outputs = inputs, (torch.empty(4), inputs[1])
        return graph.outputs

    @contextlib.contextmanager
    def capture(*args, **kwargs):
        with mock.patch.object(cuda, "capturing", True):
            yield

    compiled, spy = spied(step)
    compiled(torch.zeros(4), torch.zeros(3, 4))
    assert not cuda_graph.suits(spy.given)
    graph, cuda = Graph(), mock.MagicMock(capturing=False, graph=capture)
    cuda.CUDAGraph.return_value, cuda.is_current_stream_capturing.return_value = graph, False
    replay = cuda_graph.Replay(run, spy.given)
    ours, theirs = ([torch.zeros(3, 4) for _ in range(2)] for _ in range(2))
    calls = [(torch.randn(4), which) for which in (0, 0, 1, 0)]
    with mock.patch.object(torch, "cuda", cuda):
        results = [replay(x, ours[which]) for x, which in calls]
    for (result, written), (x, which) in zip(results, calls, strict=True):
        torch.testing.assert_close(result, step(x, theirs[which]))
        assert written is ours[which]
    torch.testing.assert_close(ours, theirs)
    assert graph.replays == 2

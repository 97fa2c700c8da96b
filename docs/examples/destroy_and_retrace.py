"""Move a wrapper to another signature, and see why each trace happens."""

import torch

import structio

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).eval()

with structio.inferenceModel(model) as compiled:
    compiled(torch.randn(1, 4))

    larger = torch.randn(32, 4)
    print(compiled.explain(larger))
    compiled.destroy()
    print(compiled.explain(larger))
    compiled(larger)

    # New weights need no trace. Another training flag needs one, and gets it without destroy().
    model[0].reset_parameters()
    print(compiled.explain(larger))
    torch.testing.assert_close(compiled(larger), model(larger))
    model.train()
    print(compiled.explain(larger))

    assert compiled.cache_info().traces == 2
assert not compiled.isCompiled()

"""Size a model for a device: the largest input that a small Ethos-U55 board runs in its time."""

import torch
import torchvision

import structio

BUDGET = 0.004  # seconds for each image

# Arm's reference system, with less SRAM.
board = structio.Profile.load("ethos-u55", name="board", memories={"sram": {"size": "512 KiB"}})
# Random weights cost as much as trained ones. Only accuracy needs real weights and samples.
model = torchvision.models.mobilenet_v2(width_mult=0.35, num_classes=10).eval()

for side in (224, 160, 128, 96):
    image = torch.randn(1, 3, side, side)
    options = structio.Options(structio.Simulator(board), precision=structio.Int8([image]))
    compiled = structio.inferenceModel(model, options)
    try:
        compiled.compile(image)
    except structio.DeviceError as error:
        print(f"{side} pixels: {error}\n")
        continue
    compiled(image)
    report = compiled.report()
    print(f"{side} pixels: {report.arena_bytes // 1024} KiB, {report.seconds * 1000:.1f} ms\n")
    if report.seconds <= BUDGET:
        print(report)
        report.save("sizing.html")
        print("\nThe timeline and the memory plan are in sizing.html.")
        break
else:
    raise SystemExit("No size is fast enough.")

"""Time the PyTorch references' training step on a GPU with the fastest settings. Prints images per second as JSON."""

import json
import statistics
import sys
import time

import torch
from torch_twins import MODES, NETWORKS


def measure_step_rate(model: torch.nn.Module, mode: str, batch: int, steps: int) -> float:
    model = model.to("cuda", memory_format=torch.channels_last)
    images = torch.rand(batch, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    labels = torch.zeros(batch, dtype=torch.long, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    if "compiled" in mode:
        torch.compiler.reset()  # otherwise earlier models count towards the recompilation limit
        model.compile(mode="reduce-overhead", dynamic=False)  # CUDA graphs

    def time_steps() -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled="bfloat16" in mode):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return batch * steps / statistics.median([time_steps() for _ in range(7)][2:])


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    batch, steps = map(int, sys.argv[1:])
    rates = {
        name: {mode: measure_step_rate(build(), mode, batch, steps) for mode in MODES}
        for name, build in NETWORKS.items()
    }
    print(json.dumps(rates))

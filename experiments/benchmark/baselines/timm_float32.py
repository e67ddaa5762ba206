"""Run the timm baseline without bfloat16 autocast, which is far slower than float32 on a CPU that emulates it."""

import runpy
from contextlib import nullcontext

import torch

torch.autocast = lambda *_: nullcontext()
runpy.run_module("timm_finetune", run_name="__main__")

"""Writes each PyTorch reference network's weights, and its outputs for `images.npy`. Runs in PyTorch's environment.

Usage: python torch_references.py DIRECTORY JOBS, where JOBS is JSON: {name: [timm name or null, download weights]}.
"""

import json
import sys
from collections import OrderedDict
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional


def randomize_weights(model, batch):
    """Randomize all parameters and fit BatchNorm to `batch`: default initialization hides errors in zero scales."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.ndim == 1 or name.endswith("gamma"):
            parameter.uniform_(0.5, 1.5)
        else:  # rounded to bfloat16, in which the largest kernels are stored
            parameter.copy_(torch.nn.init.kaiming_uniform_(parameter).bfloat16())
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(batch)
    return model.eval()


def normalize_images(images, mean, std):
    return ((torch.from_numpy(images) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2).contiguous()


def save_weights(model, directory):
    state = {key: value.bfloat16() if value.numel() > 1e6 else value for key, value in model.state_dict().items()}
    save_file(state, directory / "model.safetensors")


def save_outputs(outputs, directory):
    arrays = {name: (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).numpy() for name, x in outputs.items()}
    np.savez(directory / "outputs.npz", **arrays)


def write_backbone_reference(timm_name, download, images, directory):
    import timm  # the papers' networks need neither package
    import torchvision

    if timm_name:
        model = timm.create_model(timm_name, pretrained=download).eval()
        config = model.pretrained_cfg
        description = {"architecture": config["architecture"], "pretrained_cfg": config}
        (directory / "config.json").write_text(json.dumps(description), encoding="utf-8")
        batch = normalize_images(images, config["mean"], config["std"])
    else:
        model = torchvision.models.shufflenet_v2_x1_0()
        preset = torchvision.models.ShuffleNet_V2_X1_0_Weights.DEFAULT.transforms()
        batch = normalize_images(images, preset.mean, preset.std)
    if not download:
        save_weights(randomize_weights(model, batch), directory)
    save_outputs({"logits": model(batch)}, directory)


class ConvNorm(nn.Sequential):
    def __init__(self, inputs, outputs, size=1, stride=1, groups=1, bias=False, activation=nn.ReLU):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=bias)
        self.norm, self.activation = nn.BatchNorm2d(outputs), activation()


def chain_layers(**layers):
    return nn.Sequential(OrderedDict(layers))


class Maturity(nn.Module):
    """The maturity paper's network. Attribute names follow the Flax variable paths."""

    MEAN = STD = 0.5
    DEPTHS = (1, 2, 2, 6, 2)

    def __init__(self):
        super().__init__()
        layer, inputs = partial(ConvNorm, activation=nn.ReLU6), 32
        self.body, self.head = nn.ModuleDict({"stem": layer(3, inputs, 3, 2)}), nn.ModuleDict()
        for stage, depth in enumerate(self.DEPTHS):
            width = 64 << stage
            self.head[f"lateral{stage + 1}"] = nn.Conv2d(width, 64, 1)
            for index in range(depth):
                depthwise = layer(inputs, inputs, 3, 2 if stage and not index else 1, groups=inputs)
                self.body[f"separable{stage}_{index}"] = chain_layers(depthwise=depthwise, project=layer(inputs, width))
                inputs = width
        self.head["spatial"] = chain_layers(conv=nn.Conv2d(2, 1, 3, padding=1))
        self.head["excite"] = chain_layers(
            reduce=nn.Linear(64, 2, False), relu=nn.ReLU(), expand=nn.Linear(2, 64, False)
        )
        self.head["norm"], self.classifier = nn.BatchNorm2d(64), nn.Linear(64, 9)

    def forward(self, x):
        x, outputs = self.body["stem"](x), {}
        for stage, depth in enumerate(self.DEPTHS):
            for index in range(depth):
                x = outputs[f"c{stage + 1}"] = self.body[f"separable{stage}_{index}"](x)
        x = self.head["lateral5"](x)
        for level in (4, 3, 2, 1):
            outputs[f"p{level + 1}"] = x
            x = self.head[f"lateral{level}"](outputs[f"c{level}"]) + functional.interpolate(x, scale_factor=2)
            if level == 2:
                x = x * self.head["spatial"](torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()
        x = self.head["norm"](x * self.head["excite"](x.mean((2, 3))).sigmoid()[..., None, None])
        return outputs | {"map": x, "logits": self.classifier(x.mean((2, 3)))}


class StdcModule(nn.ModuleDict):
    def __init__(self, inputs, width):
        super().__init__({"x1": ConvNorm(inputs, width // 2)})
        inputs = width // 2
        for name, divisor, stride, dilation in (("x2", 4, 2, 2), ("x3", 8, 1, 3), ("x4", 8, 1, 3)):
            self[f"{name}_depthwise"] = nn.Conv2d(inputs, inputs, 3, stride, dilation, dilation, inputs, bias=False)
            self[name], inputs = ConvNorm(inputs, width // divisor, bias=True), width // divisor

    def forward(self, x):
        x = self["x1"](x)
        branches = [functional.avg_pool2d(x, 3, 2, 1)]
        for name in ("x2", "x3", "x4"):
            branches.append(x := self[name](self[f"{name}_depthwise"](x)))
        x = torch.cat(branches, 1)
        variance, mean = torch.var_mean(x, (2, 3), keepdim=True)
        return x * ((x - mean).square() / (4 * (variance + 1e-4)) + 0.5).sigmoid()  # SimAM


class TfsNet(nn.Module):
    """The curing paper's network. Attribute names follow the Flax variable paths."""

    MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def __init__(self):
        super().__init__()
        stem = chain_layers(
            rows=nn.Conv2d(3, 3, (3, 1), padding="same", bias=False),
            conv=nn.Conv2d(3, 32, (1, 3), padding="same", bias=False),
            norm=nn.BatchNorm2d(32),
            relu=nn.ReLU(),
            pool=nn.MaxPool2d(3, 2, 1),
        )
        widths = enumerate(pairwise((32, 128, 256, 256, 512)), 1)
        self.body = chain_layers(stem=stem, **{f"module{index}": StdcModule(*pair) for index, pair in widths})
        self.classifier = nn.Linear(512, 7)

    def forward(self, x):
        outputs = {}
        for index, stage in enumerate(self.body, 1):
            x = outputs[f"c{index}"] = stage(x)
        features = x.mean((2, 3))
        return outputs | {"features": features, "logits": self.classifier(features)}


def write_paper_reference(model, images, directory):
    batch = normalize_images(images, model.MEAN, model.STD)
    save_weights(randomize_weights(model, batch), directory)
    model, batch = model.double(), batch.double()  # so that the reference adds no rounding error
    save_outputs(model(batch) | {"training_logits": model.train()(batch)["logits"]}, directory)


def main(root, jobs):
    images, paper_networks = np.load(root / "images.npy"), {"maturity": Maturity, "tfsnet": TfsNet}
    for name, (timm_name, download) in jobs.items():
        torch.manual_seed(0)
        directory = root / name
        directory.mkdir()
        if name in paper_networks:
            write_paper_reference(paper_networks[name](), images, directory)
        else:
            write_backbone_reference(timm_name, download, images, directory)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]), json.loads(sys.argv[2]))

"""Images per second through torchvision's ImageFolder. Arguments: directory, size, workers."""

import json
import statistics
import sys
import time

import torch
from torchvision import datasets, transforms

if __name__ == "__main__":
    directory, size, workers = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    dataset = datasets.ImageFolder(
        directory, transforms.Compose([transforms.Resize((size, size)), transforms.PILToTensor()])
    )
    loader = torch.utils.data.DataLoader(dataset, batch_size=4, num_workers=workers, persistent_workers=True)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        torch.cat([images for images, _ in loader])
        seconds.append(time.perf_counter() - start)
    print(json.dumps(len(dataset) / statistics.median(seconds[1:])))  # the first pass starts the workers

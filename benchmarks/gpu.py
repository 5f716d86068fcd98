"""A ResNet-32 epoch beside a plain loop with a DataLoader, and the `fast` preset from scratch.

Epochs are the median of five, which leaves out the first one's start-up and compilation.
"""

import argparse
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from common import plain_network, seconds
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import tailwise
from tailwise.data.decoded_images import decode_dataset, get_usable_core_count
from tailwise.data.imbalance import draw_imbalanced
from tailwise.data.readers.sources import read_data
from tailwise.data.resize import ResizeConfig

EPOCHS = 5


class PlainImages(Dataset):
    """As torchvision's CIFAR10 serves them."""

    def __init__(self, images):
        self.pixels, self.labels = (
            decode_dataset(images, ResizeConfig(32))[0].resident,
            images.labels,
        )
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
            ]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def train_plain_epoch(network, optimizer, batches, device):
    for images, labels in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(network(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
    loss.item()  # waits for the device


def main(data, device, compile):
    images = draw_imbalanced(read_data(data).splits["train"], "lt:100")
    network = plain_network().to(device)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, weight_decay=2e-4)
    batches = DataLoader(
        PlainImages(images), 128, shuffle=True, num_workers=min(8, get_usable_core_count()),
        pin_memory=device == "cuda", persistent_workers=True,
    )  # fmt: skip
    epoch = partial(train_plain_epoch, network, optimizer, batches, device)
    plain = np.median([seconds(epoch) for _ in range(EPOCHS)])
    print(f"plain loop: {plain:.2f} s an epoch")
    train = partial(tailwise.train, images, device=device, compile=compile, report=False)
    tailwise_seconds = np.median(train(recipe="ce", epochs=EPOCHS).training["epoch_seconds"])
    print(f"tailwise: {tailwise_seconds:.2f} s an epoch, {plain / tailwise_seconds:.1f}x")
    preset = sum(train(preset="fast", from_scratch=True).training["epoch_seconds"])
    print(f"fast from scratch: {preset:.1f} s of training")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compile", action="store_true")
    main(**vars(parser.parse_args()))

"""The alternative to the presets: timm's ResNet-18, fine-tuned in a plain loop for a given time.

It has the logit-adjusted loss, and a learning rate chosen on held-out groups of the training split.
That search, and decoding, do not count towards its time.
"""

import argparse
import time

import numpy as np
import timm
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score
from torchvision.transforms import v2

from tailwise.data.decoded_images import decode_dataset
from tailwise.data.native_sizes import compute_median_side
from tailwise.data.readers.sources import read_data
from tailwise.data.resize import ResizeConfig
from tailwise.data.splits import assign_folds, compute_group_ids
from tailwise.training.device import create_device_context

BATCH_SIZE = 32
NORMALIZE = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def to_input(pixels):
    return NORMALIZE(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)


def train_network(decoded, rate, seconds):
    """AdamW with a warm-up and a linear decay, both by the clock."""
    torch.manual_seed(0)
    counts, labels = decoded.images.counts, torch.from_numpy(decoded.images.labels)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(counts))
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    log_prior = torch.tensor(np.log(counts / counts.sum()), dtype=torch.float32)
    crop = v2.RandomResizedCrop(decoded.resize_config.size, (0.8, 1), (0.9, 1.1))
    augment = v2.Compose([crop, v2.RandomHorizontalFlip()])
    context, start_time = create_device_context("cpu"), time.perf_counter()
    while True:
        batches = torch.randperm(len(labels)).split(BATCH_SIZE)[:-1]
        for batch, pixels in zip(
            batches, decoded.batches([b.numpy() for b in batches]), strict=True
        ):
            fraction = (time.perf_counter() - start_time) / seconds
            if fraction >= 1:
                return network.eval()
            optimizer.param_groups[0]["lr"] = rate * min(fraction / 0.1, (1 - fraction) / 0.9)
            images = torch.stack([augment(image) for image in to_input(pixels)])
            with context.autocast():
                logits = network(context.to_memory_format(images))
            F.cross_entropy(logits.float() + log_prior, labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()


@torch.no_grad()
def score_network(network, decoded):
    batches = np.array_split(np.arange(len(decoded)), len(decoded) // 64 + 1)
    predicted = [network(to_input(pixels)).argmax(dim=1) for pixels in decoded.batches(batches)]
    return balanced_accuracy_score(decoded.images.labels, torch.cat(predicted))


def main(data, seconds, rates):
    splits = read_data(data).splits
    images = splits["train"]
    resize_config = ResizeConfig(min(224, max(96, compute_median_side(images))))
    train = decode_dataset(images, resize_config)[0]
    rate = rates[0]
    if len(rates) > 1:
        group_ids = compute_group_ids(np.arange(len(train)), train.images.groups)
        is_held_out = assign_folds(train.images.labels, group_ids, 4, 0, train.digests) == 0
        scores = [
            score_network(
                train_network(train.take(~is_held_out), one, seconds / 4), train.take(is_held_out)
            )
            for one in rates
        ]
        print(
            "held-out:", *(f"{one:g} {score:.1%}" for one, score in zip(rates, scores, strict=True))
        )
        rate = rates[np.argmax(scores)]
    test = decode_dataset(splits["test"].with_classes(images.classes), resize_config)[0]
    accuracy = score_network(train_network(train, rate, seconds), test)
    print(
        f"{resize_config.size} px, rate {rate:g}, {seconds:g} s: balanced accuracy {accuracy:.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("seconds", type=float, help="of training")
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3])
    main(**vars(parser.parse_args()))

"""Common baselines beside the pretrained `fast` preset. Usage: baseline_accuracy.py DATA

DATA has train/ and test/ with class directories.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import tailwise


def fine_tune(directory, size=160, epochs=5):
    """timm's ResNet-18 with cross-entropy, as the tutorials do it."""
    torch.manual_seed(0)
    normalization = [
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    augmentation = [transforms.RandomResizedCrop(size, (0.6, 1)), transforms.RandomHorizontalFlip()]
    train = datasets.ImageFolder(
        directory / "train", transforms.Compose(augmentation + normalization)
    )
    test = datasets.ImageFolder(
        directory / "test", transforms.Compose([transforms.Resize((size, size)), *normalization])
    )
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(train.classes))
    batches = DataLoader(train, 64, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, total_steps=epochs * len(batches)
    )
    for _ in range(epochs):
        for images, labels in batches:
            optimizer.zero_grad()
            F.cross_entropy(network(images), labels).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        predicted = torch.cat(
            [network.eval()(images).argmax(1) for images, _ in DataLoader(test, 64)]
        )
    return balanced_accuracy_score(test.targets, predicted)


def fit_logistic_regression(model, directory):
    """Class-weighted, on the features of the preset's backbone, at the preset's precision."""
    splits = []
    for split in ("train", "test"):
        rows = model.predict(directory / split, features=True, precision="auto")
        splits.append(
            (np.stack([row.features for row in rows]), [Path(row.path).parent.name for row in rows])
        )
    head = make_pipeline(
        StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000)
    )
    return balanced_accuracy_score(splits[1][1], head.fit(*splits[0]).predict(splits[1][0]))


def print_timed_accuracy(name, job):
    start_time = time.perf_counter()
    accuracy = job()
    print(
        f"{name}: balanced accuracy {accuracy:.1%} in {time.perf_counter() - start_time:.0f} s",
        flush=True,
    )


def main(directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["TAILWISE_CACHE"] = temporary_directory
        out = Path(temporary_directory) / "model"
        print_timed_accuracy(
            "tailwise fast",
            lambda: tailwise.train(directory, preset="fast", out=out).training["metrics"][
                "balanced_accuracy"
            ],
        )
        print_timed_accuracy(
            "logistic regression", lambda: fit_logistic_regression(tailwise.load(out), directory)
        )
    print_timed_accuracy("ResNet-18, fine-tuned", lambda: fine_tune(directory))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""How much choosing the weight decay on held-out data can raise the held-out score.

Usage: selection_bias.py DATA SEED_COUNT [PRESET]

It prints the chosen candidate's lead over the candidates' mean. If they are equally good, that
lead is the bias. The test split is not read.
"""

import sys

import numpy as np

import tailwise
from tailwise.data.readers.sources import read_data

FACTORS = (0.25, 1, 4)  # of the default weight decay, as in `standard` and `best`


def main(data, seed_count, preset="standard"):
    images = {"train": read_data(data).splits["train"]}

    def train_with(weight_decays, seed):
        settings = {"weight_decays": weight_decays}
        return tailwise.train(images, preset=preset, seed=seed, settings=settings, report=False)

    default_decay = train_with([], 0).metadata.recipe["optimizer"]["weight_decay"]
    candidates = [default_decay * factor for factor in FACTORS]
    leads = []
    for seed in range(int(seed_count)):
        chosen, *others = (
            train_with(weight_decays, seed).training["held_out_balanced_accuracy"]
            for weight_decays in (candidates, *([decay] for decay in candidates))
        )
        leads.append(chosen - np.mean(others))
    print(
        f"lead of the chosen candidate in points, by seed: {np.round(np.multiply(leads, 100), 1)}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Several networks that train independently and predict jointly, inside one module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Ensemble(nn.ModuleList):
    """Each member writes its own block of the output's channels.

    In training, a member receives only its shard of the batch and the other blocks are zero. So
    one linear head acts as a separate head for each member, and members cannot co-adapt. In eval
    mode all receive every image, scaled so that this head gives the mean of their logits.
    """

    def forward(self, feature_maps: Tensor) -> Tensor:
        # Batch norm needs two images for each member, which an epoch's last batch may lack.
        if not self.training or len(feature_maps) < 2 * len(self):
            return torch.cat([member(feature_maps) for member in self], dim=1) / len(self)
        blocks = []
        shards = feature_maps.tensor_split(len(self))
        for index, (member, shard) in enumerate(zip(self, shards, strict=True)):
            output = member(shard)
            before, after = index * output.shape[1], (len(self) - 1 - index) * output.shape[1]
            blocks.append(F.pad(output, (0, 0, 0, 0, before, after)))
        return torch.cat(blocks)

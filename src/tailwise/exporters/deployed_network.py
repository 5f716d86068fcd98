"""The module that every export target converts."""

import torch
from torch import Tensor, nn

from tailwise.evaluation.novelty import NoveltyScorer, compute_pixel_statistics
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.inference.onnx_format import OUTPUT_NAMES
from tailwise.models.network import Network


class DeployedNetwork(nn.Module):
    """A network with its normalisation, test-time views, postprocessing and novelty score."""

    logit_offset: Tensor
    decision_offsets: Tensor

    def __init__(
        self, network: Network, postprocessor: Postprocessor, scorer: NoveltyScorer | None
    ) -> None:
        super().__init__()
        self.network, self.temperature = network, postprocessor.calibration.temperature
        self.register_buffer("logit_offset", torch.as_tensor(postprocessor.logit_offset).float())
        self.register_buffer("decision_offsets", torch.tensor(postprocessor.decision_offsets))
        self.unknown_threshold, self.scorer = postprocessor.unknown_threshold, nn.Module()
        for name, array in vars(scorer).items() if scorer else ():
            self.scorer.register_buffer(name, torch.tensor(array))
        self.output_names = (*OUTPUT_NAMES, "label", *(("novelty", "unknown") if scorer else ()))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Map ``(N, 3, size, size)`` in 0..1 to the tensors of ``output_names``."""
        features = self.network.embed(pixels)
        logits = self.network.head(features)
        adjusted = logits / self.temperature + self.logit_offset
        labels = (adjusted + self.decision_offsets).argmax(dim=1)
        outputs = (adjusted.softmax(dim=1), logits, features, labels)
        if self.unknown_threshold is None:
            return outputs
        scorer = NoveltyScorer(**dict(self.scorer.named_buffers()))
        statistics = compute_pixel_statistics(pixels, xp=torch)
        novelty = scorer.compute_novelty(features, statistics, xp=torch)
        return *outputs, novelty, novelty > self.unknown_threshold

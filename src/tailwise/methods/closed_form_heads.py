"""Linear heads that are solved for, from the features of a sample of unaugmented images."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.common.errors import ConfigError
from tailwise.methods.component import Component, HookContext

_RIDGE_LOGIT_SCALE = 12.0
_COVARIANCE_IMAGE_COUNT = 20_000
_SPREAD_IMAGE_COUNT = 1024
_EPSILON = 1e-9


def compute_feature_scale[Array: (np.ndarray, Tensor)](deviations: Array) -> Array:
    """Divisors ``(D,)`` that give centred features with ``deviations`` a norm of about 1."""
    return (deviations + 0.1 * deviations.mean() + _EPSILON) * len(deviations) ** 0.5


class RidgeHead(Component):
    """Starts a phase from a class-balanced ridge regression, so that no random head distorts it.

    Args:
        images: The size of the sample; see `HookContext.subsample`.
        penalty: On the weights, for features that are scaled to a squared norm of about 1.
    """

    def __init__(self, *, images: int = 3000, penalty: float = 0.1) -> None:
        self.image_count, self.penalty = images, penalty

    @torch.no_grad()
    def on_epoch_start(self, context: HookContext) -> None:
        if not context.is_phase_start:
            return
        head = context.network.head
        if not isinstance(head, nn.Linear):
            raise ConfigError('The component ridge needs head = "linear".')
        features, labels, mean, scale = _standardize_sample(context, self.image_count)
        counts = labels.bincount(minlength=context.class_count).float()
        roots = (counts.mean() / counts)[labels, None].sqrt()
        rows, targets = roots * features, F.one_hot(labels, len(counts)) - 1 / len(counts)
        solution = _solve_regularized(rows, self.penalty, rows.T @ (roots * targets))
        weight = _RIDGE_LOGIT_SCALE * solution.T / scale
        head.weight.copy_(weight)
        head.bias.copy_(-weight @ mean)


class DiscriminantBlend(Component):
    """Averages a trained linear head with a linear discriminant, before every evaluation.

    A rare class's few images fix its mean, and all classes together estimate the covariance. Each
    class's whitened direction gets unit length, since the distance of a mean of few images is
    overestimated. A head that is not linear stays as it is.

    Args:
        images: The size of the sample; see `HookContext.subsample`. By default the means are
            those of all images, and only the covariance is a sample's.
        fraction: The discriminant's share, after its logits are scaled to the head's spread.
        shrinkage: The share of the covariance that is replaced by its mean variance.
    """

    def __init__(
        self, *, images: int | None = None, fraction: float = 0.55, shrinkage: float = 0.15
    ) -> None:
        if not (0 <= fraction <= 1 and 0 < shrinkage < 1):
            raise ConfigError(
                "discriminant needs a fraction from 0 to 1 and a shrinkage between 0 and 1, not "
                f"{fraction} and {shrinkage}."
            )
        self.image_count, self.fraction, self.shrinkage = images, fraction, shrinkage

    @torch.no_grad()
    def on_before_evaluation(self, context: HookContext) -> None:
        head = context.network.head
        if not isinstance(head, nn.Linear):
            return
        sample_size = self.image_count or _COVARIANCE_IMAGE_COUNT
        features, labels, mean, scale = _standardize_sample(context, sample_size)
        classes, labels, counts = labels.unique(return_inverse=True, return_counts=True)
        if self.image_count or len(labels) == len(context.labels):
            sums = features.new_zeros(len(classes), len(mean)).index_add_(0, labels, features)
            means = sums / counts[:, None]
        else:
            means = (context.compute_class_means().cpu()[classes] - mean) / scale
        directions, center = self._fit_discriminant(means, features - means[labels])
        trained = head.weight.cpu()[classes] * scale
        # The rows cycle through the classes, so a stride could select a single class.
        sample = features[torch.randperm(len(features))[:_SPREAD_IMAGE_COUNT]]
        factor = _compute_spread(sample @ trained.T) / _compute_spread(sample @ directions.T)
        weight = factor * directions / scale
        bias = -weight @ (mean + center * scale)
        for parameter, target in ((head.weight, weight), (head.bias, bias)):
            parameter[classes] = parameter[classes].lerp(target.to(parameter), self.fraction)

    def _fit_discriminant(self, means: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """The classes' directions ``(C, D)``, and the point ``(D,)`` where all logits are 0."""
        # The features have a squared norm of about 1, and the floor keeps float32 accurate.
        total_variance = max(residuals.square().sum().item(), 1e-4 * len(residuals))
        penalty = self.shrinkage / (1 - self.shrinkage) * total_variance / means.shape[1]
        center = means.mean(dim=0)
        directions = _solve_regularized(residuals, penalty, (means - center).T).T
        squared_norms = (directions * (means - center)).sum(dim=1, keepdim=True)
        return directions / squared_norms.clamp(min=_EPSILON).sqrt(), center


def _standardize_sample(
    context: HookContext, image_count: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Standardised features ``(N, D)`` on the host, their labels, and the mean and divisor."""
    sample = context.subsample(image_count)
    features = torch.cat([block.cpu() for block, _ in sample.iter_features()])
    deviations, mean = torch.std_mean(features, dim=0, correction=0)
    scale = compute_feature_scale(deviations)
    return features.sub_(mean).div_(scale), sample.labels, mean, scale


def _solve_regularized(rows: Tensor, penalty: float, targets: Tensor) -> Tensor:
    """Solve ``(rows.T @ rows + penalty * I) @ x = targets``, through the smaller Gram matrix."""
    is_wide = len(rows) < rows.shape[1]
    gram = rows @ rows.T if is_wide else rows.T @ rows
    gram.diagonal().add_(penalty)
    factor = torch.linalg.cholesky(gram.double())
    solution = torch.cholesky_solve((rows @ targets if is_wide else targets).double(), factor)
    return (targets - rows.T @ solution.float()) / penalty if is_wide else solution.float()


def _compute_spread(logits: Tensor) -> Tensor:
    """The deviation of ``logits`` ``(N, C)``, without each image's and each class's offset."""
    centered = logits - logits.mean(dim=1, keepdim=True)
    return (centered - centered.mean(dim=0)).std() + _EPSILON

"""How many images a run predicts besides those of its training steps."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass

HELD_OUT_IMAGE_COUNT = 1500
# With fewer classes, gradient descent learns a head within a short run.
_MIN_REFITTED_CLASS_COUNT = 24


@dataclass(frozen=True)
class Workload:
    """The size of the training split, and that of the split which is scored at the end.

    Samples are smaller with ``is_pretrained``, since a pretrained network's pass costs more.
    """

    image_count: int
    class_count: int
    evaluated_count: int

    @classmethod
    def from_splits(cls, splits: Mapping[str, Sized], class_count: int) -> Workload:
        evaluated = splits.get("test") or splits.get("val") or ()
        return cls(len(splits["train"]), class_count, len(evaluated))

    @property
    def head_start_count(self) -> int:
        """The images from which a fine-tuned network's head is initialised."""
        return min(self.image_count, max(256, 4 * self.class_count))

    @property
    def head_refit_count(self) -> int:
        """The images on which it is fitted again before each evaluation, if any."""
        if self.class_count < _MIN_REFITTED_CLASS_COUNT:
            return 0
        return min(self.image_count, max(min(3000, 25 * self.class_count), 8 * self.class_count))

    def count_reference_images(self, *, is_pretrained: bool) -> int:
        """The training images that the novelty detector is fitted to."""
        total = min(3000, max(600, 12 * self.class_count)) if is_pretrained else 3000
        return min(self.image_count, max(total, 8 * self.class_count))

    def count_diagnostic_images(self, *, is_pretrained: bool) -> int:
        """The training images that the report's diagnostics are measured on, at most."""
        return max(200 if is_pretrained else 1000, 2 * self.class_count)

    def count_closing_inferences(self, *, is_pretrained: bool) -> int:
        """The images that are predicted after the last step."""
        return (
            self.evaluated_count
            + is_pretrained * self.head_refit_count
            + self.count_reference_images(is_pretrained=is_pretrained)
            + min(self.image_count, self.count_diagnostic_images(is_pretrained=is_pretrained))
        )

    def count_inferences(self, *, is_pretrained: bool) -> int:
        """All images that are predicted, with the held-out ones and those that fit the head."""
        return (
            self.count_closing_inferences(is_pretrained=is_pretrained)
            + self.count_reference_images(is_pretrained=is_pretrained)
            + min(self.image_count // 4, HELD_OUT_IMAGE_COUNT)
            + is_pretrained * (self.head_start_count + self.head_refit_count)
        )

"""The decisions that turn a preset and a time limit into one recipe."""

from dataclasses import dataclass

from tailwise.config.fine_tuning import FineTuningConfig
from tailwise.config.presets import BackboneTier


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What trials and timings have decided. A resumed run reads it and repeats neither.

    Attributes:
        key: A digest of the options and class counts that it was made for.
        preset: Replaces the user's preset, which a time limit may leave open.
        from_scratch: Whether the built-in network has won the trials.
        tier: Replaces the frozen backbone that the preset would select.
        fine_tuning: Set if a pretrained network is fine-tuned.
        max_sample_count: The most images in all training steps that the time limit allows.
    """

    key: str = ""
    preset: str | None = None
    from_scratch: bool = False
    tier: BackboneTier | None = None
    fine_tuning: FineTuningConfig | None = None
    max_sample_count: int | None = None

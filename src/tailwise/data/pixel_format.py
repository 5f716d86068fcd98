"""How stored pixel values and pages map to the 8-bit RGB that a network reads."""

from dataclasses import dataclass
from itertools import pairwise

from tailwise.common.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class PixelFormat:
    """Fitted on the training images, stored in the model and used for every later image.

    Attributes:
        intensity_range: The stored values that map to 0 and 255 in high-bit-depth images.
            None, for a model trained on 8-bit images, is the full range of each image's type.
        intensity_knots: Increasing values inside ``intensity_range``. With its two ends, they
            map to evenly spaced output levels. Empty for a linear mapping.
        min_peak: A high-bit-depth image whose values all lie below this is refused, since it
            has fewer significant bits than the training images. None disables the check.
        accepts_eight_bit: Whether an 8-bit image is comparable with the training images.
        accepts_unit_floats: Whether a float image within 0..1 is scaled by 255, bypassing
            ``intensity_range``.
        decoder_version: 1 reproduces model format 1: Pillow alone, first page only, no checks.
    """

    intensity_range: tuple[float, float] | None = None
    intensity_knots: tuple[float, ...] = ()
    min_peak: float | None = None
    accepts_eight_bit: bool = True
    accepts_unit_floats: bool = False
    decoder_version: int = 2

    def __post_init__(self) -> None:
        if not all(lower < upper for lower, upper in pairwise(self.intensity_curve or ())):
            raise ConfigError(
                f"intensity_range {self.intensity_range} and its intensity_knots must increase."
            )
        if self.decoder_version not in (1, 2):
            raise ConfigError(f"decoder_version must be 1 or 2, not {self.decoder_version}.")

    @property
    def intensity_curve(self) -> tuple[float, ...] | None:
        """The stored values that map to evenly spaced levels from 0 to 255."""
        if self.intensity_range is None:
            return None
        low, high = self.intensity_range
        return (low, *self.intensity_knots, high)


DEFAULT_PIXEL_FORMAT = PixelFormat()
FORMAT_1_PIXEL_FORMAT = PixelFormat(decoder_version=1)

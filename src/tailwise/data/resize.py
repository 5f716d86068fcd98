"""The size and crop of a network's input."""

from dataclasses import dataclass

_MIN_JPEG_DRAFT = 360
# Decoding reduces no image below this side, so it cannot change the scale of a letterboxed one.
MAX_LETTERBOX = _MIN_JPEG_DRAFT


@dataclass(frozen=True)
class ResizeConfig:
    """How an image is resized to the square input.

    Attributes:
        size: The side of the input, in pixels.
        crop: The side of a center crop, as a fraction of the shorter side. None resizes the
            whole image without preserving its aspect ratio, so that its edges are kept.
        letterbox: If set, the aspect ratio is kept and the rest is padded. An image whose longer
            side is below this many pixels is also drawn smaller, by the cube root of that ratio,
            so that the network sees its original size.
    """

    size: int
    crop: float | None = None
    letterbox: int | None = None

    @property
    def jpeg_draft(self) -> int:
        """JPEGs decode at 1/2, 1/4 or 1/8 scale as long as both sides keep this many pixels."""
        return max(_MIN_JPEG_DRAFT, self.size * 3 // 2)

    def compute_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of the region of an image that becomes the input."""
        if not self.crop:
            return 0, 0, width, height
        side = min(width, height) * self.crop
        left, top = (width - side) / 2, (height - side) / 2
        return left, top, left + side, top + side

    def compute_input_box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of the region of the input that an image fills."""
        if not self.letterbox:
            return 0, 0, self.size, self.size
        longer_side = max(width, height)
        scale = self.size / longer_side * min(1, longer_side / self.letterbox) ** (1 / 3)
        width, height = (max(1, round(side * scale)) for side in (width, height))
        left, top = (self.size - width) // 2, (self.size - height) // 2
        return left, top, left + width, top + height

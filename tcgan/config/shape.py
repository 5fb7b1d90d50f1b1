"""The size of a model's images."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from tcgan.errors import InputError

SIDE_STEP = 16
LONGEST_SIDE = 1024

Channels = Literal[1, 2, 3, 4]  # one or three colours, and then perhaps alpha or a mask


def resolution_of(width: int, height: int) -> int | str:
    return width if width == height else f"{width}x{height}"


def _canonical(value: Any) -> int | str:
    written = re.fullmatch(r"([0-9]{1,9})(?:\s*[x×*]\s*([0-9]{1,9}))?(?:\s*px)?", str(value).strip().lower())
    width, height = (int(written[1]), int(written[2] or written[1])) if written else (0, 0)
    if not all(0 < side <= LONGEST_SIDE and side % SIDE_STEP == 0 for side in (width, height)):
        rule = f"Give a side such as 128, or a width and height such as 192x128, in multiples of {SIDE_STEP}"
        raise PydanticCustomError("resolution", f"{rule} up to {LONGEST_SIDE}")
    return resolution_of(width, height)


Resolution = Annotated[int | str, BeforeValidator(_canonical)]  # a square's side, or "WIDTHxHEIGHT"


def colours_among(channels: int) -> int:
    return 1 if channels < 3 else 3


class ImageShape(NamedTuple):
    """The height, width and channels of an image, in the order of a stored array's axes."""

    height: int
    width: int
    channels: int

    @classmethod
    def of(cls, resolution: int | str, channels: int = 3) -> ImageShape:
        sides = [int(side) for side in str(resolution).split("x")]
        return cls(sides[-1], sides[0], channels)

    @property
    def side(self) -> int:
        """The side of a square image, for the networks that draw no other."""
        if self.height != self.width or self.height.bit_count() > 1:
            raise InputError(
                f"This network needs squares whose side is a power of two, not {self.size_text}.",
                f"Use --resolution {1 << self.short_side.bit_length() - 1}, with the original images.",
            )
        return self.height

    @property
    def short_side(self) -> int:
        return min(self.height, self.width)

    @property
    def mean_side(self) -> int:
        """The side of a square of about the same area."""
        return round(self.area**0.5)

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def pyramid(self) -> list[ImageShape]:
        """This shape and its exact halvings, smallest first, with no side below 4."""
        shapes = [self]
        while shapes[0].short_side >= 8 and not (shapes[0].height % 2 or shapes[0].width % 2):
            shapes.insert(0, shapes[0].reduced(2))
        return shapes

    def reduced(self, factor: int) -> ImageShape:
        return self._replace(height=self.height // factor, width=self.width // factor)

    @property
    def colours(self) -> int:
        return colours_among(self.channels)

    @property
    def channels_first(self) -> tuple[int, int, int]:
        """The same sizes in the order of a tensor's axes."""
        return self.channels, self.height, self.width

    @property
    def size_text(self) -> str:
        return f"{self.height} px" if self.height == self.width else f"{self.width} × {self.height} px"

    def describe(self, extra: str | None) -> str:
        kind = "transparent" if extra == "alpha" else "grey" if self.colours == 1 else "colour"
        return f"{kind} images of {self.size_text}{', with masks' if extra == 'mask' else ''}"

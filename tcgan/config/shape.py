"""The size of a model's images."""

from typing import NamedTuple

from tcgan.errors import InputError


class ImageShape(NamedTuple):
    """The height, width and channels of an image, in the order of a stored array's axes."""

    height: int
    width: int
    channels: int

    @classmethod
    def square(cls, side: int, channels: int = 3) -> "ImageShape":
        return cls(side, side, channels)

    @property
    def side(self) -> int:
        """The side of a square image, for the networks that draw no other."""
        if self.height != self.width:
            raise InputError(f"This network needs square images, not {self.size_text}.", "Change --resolution.")
        return self.height

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def channels_first(self) -> tuple[int, int, int]:
        """The same sizes in the order of a tensor's axes."""
        return self.channels, self.height, self.width

    @property
    def size_text(self) -> str:
        return f"{self.height} px" if self.height == self.width else f"{self.width} × {self.height} px"

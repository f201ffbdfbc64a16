"""Turns a slice of a stored tensor into the rows of bytes that hold it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import EllipsisType

from ckptfs_gpu._checkpoint import Stored

Index = slice | tuple[slice | EllipsisType, ...]

# Rows this long are read as ranges of their own, which lets cuFile read them.
WIDE_ROW = 1 << 20
MAX_RANGES = 1 << 20


@dataclass(frozen=True)
class Part:
    """The indices that are wanted along each dimension."""

    stored: Stored
    sides: tuple[range, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.sides))

    def _split(self) -> tuple[list[range], range, int, int]:
        """The sides that need a range for each index, the indices of the rows, a row's length and
        the bytes from one row to the next."""
        shape = self.stored.shape
        cut = [axis for axis, size in enumerate(shape) if len(self.sides[axis]) < size]
        if not cut:
            return [], range(1), self.stored.length, 0
        stride = self.stored.length // math.prod(shape[: cut[-1]])
        length = stride // shape[cut[-1]] * len(self.sides[cut[-1]])
        if length >= WIDE_ROW or cut[-1] == 0:
            return list(self.sides[: cut[-1]]), range(1), length, 0
        # Whole dimensions between the last two cuts only make more rows.
        outer = cut[-2] if len(cut) > 1 else 0
        rows = math.prod(self.shape[outer : cut[-1]])
        return list(self.sides[:outer]), range(rows), length, stride

    def rows(self) -> Iterator[tuple[int, int, int, int]]:
        """The offset, length, count and stride of each, in the order of the result."""
        if 0 in self.shape:
            return
        leading, rows, length, stride = self._split()
        if math.prod(map(len, leading)) > MAX_RANGES:
            raise ValueError(f"a slice of shape {self.shape} needs over {MAX_RANGES} ranges")
        shape = self.stored.shape
        steps = [self.stored.length // math.prod(shape[: axis + 1]) for axis in range(len(shape))]
        rest = [side.start for side in self.sides[len(leading) :]]
        for first in itertools.product(*leading):
            offset = sum(index * step for index, step in zip([*first, *rest], steps, strict=True))
            yield self.stored.offset + offset, length, len(rows), stride


def select(key: str, stored: Stored, index: Index) -> Part:
    """As `tensor[index]` does."""
    items = list(index) if isinstance(index, tuple) else [index]
    slices = [item for item in items if isinstance(item, slice)]
    ellipses = [at for at, item in enumerate(items) if item is ...]
    if len(slices) + len(ellipses[:1]) < len(items):
        raise TypeError(f"the slice of {key!r} may hold only slices and one ..., not {index!r}")
    if (missing := len(stored.shape) - len(slices)) < 0:
        raise ValueError(f"{key!r} has the shape {stored.shape}, which {index!r} does not fit")
    at = ellipses[0] if ellipses else len(slices)
    slices[at:at] = [slice(None)] * missing
    sides = tuple(range(size)[each] for size, each in zip(stored.shape, slices, strict=True))
    if any(side.step != 1 for side in sides):
        raise ValueError(f"the slice of {key!r} must have steps of 1")
    return Part(stored, sides)

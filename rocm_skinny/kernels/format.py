"""How a quantised weight is stored: value = (code - zero point) * scale."""

import functools
import re
from dataclasses import dataclass

from rocm_skinny.kernels.layout import LAYOUTS, TILED_SIDE, Bits, Layout, counting, of_axis

DENSE = "dense"
# bf16 without loss. It has no scales, and so no `Format`.
PACKED12 = "packed12"
# Its quarters start on 16 bytes, an escape's column has 16 bits, and a lane takes each escape.
PACKED12_COLUMNS = range(32, 2**16, 32)
MOST_ESCAPES = 32
# The bits of a plane's element that are its own weight's.
OWN_BITS = 0x87FF
# (plane, left shift, mask) of each piece of the fourth weight, in the planes' other bits.
FOURTH_BITS = (0, -11, 0x000F), (1, -7, 0x00F0), (2, -3, 0x0700), (2, 1, 0x8000)
GROUPS = 32, 64, 128
BLOCK_SIDE = 128
INT4_ZERO = 8
_LABEL = re.compile(
    r"(?P<code>int4|int8|fp8|fp8fnuz)(?:-g(?P<group>32|64|128)|-(?P<block>block))?"
    r"(?:-(?P<zeros>zeros|floatzeros|scaledzeros))?(?P<f32>-f32)?(?:-(?P<layout>machete|marlin))?"
)


@dataclass(frozen=True)
class Format:
    """`group` columns share a scale, or with 0 a whole row. In a block, 128 rows do as well.

    `zeros` says how 4-bit zero points are kept: "zeros" eight rows to a word, "floatzeros" like
    the scales, and "scaledzeros" times minus the scale. Without any, the zero point is 8.
    """

    code: str
    group: int = 0
    block: bool = False
    zeros: str = ""
    # Else the scales have the dtype of x.
    f32_scales: bool = False
    layout_name: str = "rows"

    @property
    def label(self) -> str:
        """As in "int4-g128-zeros-marlin"."""
        scales = "block" if self.block else f"g{self.group}" if self.group else ""
        layout = self.layout_name if self.layout.tiled else ""
        return "-".join(
            filter(None, [self.code, scales, self.zeros, "f32" * self.f32_scales, layout])
        )

    @property
    def bits(self) -> int:
        return 4 if self.code == "int4" else 8

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.layout_name]

    @property
    def order(self) -> Bits:
        return self.layout.codes[self.bits]

    @property
    def scale_order(self) -> Bits:
        return self.layout.group_scales if self.group else self.layout.row_values

    @property
    def family(self) -> tuple[int, str]:
        """Formats of one family read memory alike, and so like the same tiles."""
        return self.bits, self.layout_name

    @property
    def multiples(self) -> tuple[int, int]:
        """What the kernels need out_features and in_features to be multiples of."""
        return (TILED_SIDE, TILED_SIDE) if self.layout.tiled else (1, 128 // self.bits)

    @property
    def lane_bits(self) -> Bits:
        """The codes that a lane of the matrix-core body reads in one stretch.

        Four lanes in a row feed one product, so together they have to stay within a group.
        """
        if self.layout.tiled:
            return self.order[:5]
        codes = min(128 // self.bits, self.group // 4 or 32)
        return self.order + counting("k", codes.bit_length() - 1, len(self.order))

    @property
    def lane_shape(self) -> tuple[int, int]:
        """The rows and columns of that stretch."""
        return 1 << len(of_axis("n", self.lane_bits)), 1 << len(of_axis("k", self.lane_bits))

    def scale_factor(self, dtype: str) -> float:
        """vLLM folds the difference of the exponents' biases into Marlin's FP8 scales."""
        folded = (self.code, self.layout_name) == ("fp8", "marlin")
        return 2.0 ** -(120 if dtype == "bfloat16" else 8) if folded else 1.0

    @property
    def block_columns(self) -> int:
        return 1 << len(of_axis("k", self.order))

    def row_bytes(self, in_features: int) -> int:
        """A row is padded to whole words."""
        return -(-in_features * self.bits // 32) * 4

    def scale_rows(self, out_features: int) -> int:
        return -(-out_features // BLOCK_SIDE) if self.block else out_features

    def groups(self, in_features: int) -> int:
        return -(-in_features // self.group) if self.group else 1


@functools.cache
def format_of(label: str) -> Format:
    """Raises ValueError for a label that names no quantised format."""
    if match := _LABEL.fullmatch(label):
        block, group, zeros = bool(match["block"]), int(match["group"] or 0), match["zeros"] or ""
        layout = match["layout"] or "rows"
        found = Format(
            match["code"], BLOCK_SIDE if block else group, block, zeros, bool(match["f32"]), layout
        )
        within_lanes = 4 * found.lane_shape[1] <= (found.group or BLOCK_SIDE)
        if within_lanes and (not zeros or found.bits == 4) and not (block and found.layout.tiled):
            return found
    raise ValueError(
        f"{label!r} is not a format such as packed12, int4-g128, int8 or fp8-block-f32"
    )


def is_format(label: str) -> bool:
    try:
        return label in (DENSE, PACKED12) or bool(format_of(label))
    except ValueError:
        return False


class StaysDense(Exception):
    """Why packed12 cannot hold a matrix."""


def check_packable(shape: tuple[int, ...], dtype: str) -> None:
    """Raises StaysDense for what is known without the values."""
    if dtype != "bfloat16":
        raise StaysDense(f"only bfloat16 packs, not {dtype}")
    if len(shape) != 2 or not shape[0] or shape[1] not in PACKED12_COLUMNS:
        first, last = PACKED12_COLUMNS[0], PACKED12_COLUMNS[-1]
        raise StaysDense(f"only a matrix with a multiple of {first} columns packs, up to {last}")

"""A matmul as the kernels see it: x (tokens, in) times the transpose of a weight (out, in)."""

from dataclasses import dataclass

from rocm_skinny.kernels.format import DENSE, PACKED12, Format, format_of

DTYPES = ("bfloat16", "float16")
ELEMENT_BYTES = 2
# One lane loads 16 bytes at a time.
VECTOR_BYTES = 16
VECTOR_ELEMENTS = VECTOR_BYTES // ELEMENT_BYTES
# Up to here every problem is raced against the stock path. Above, the libraries usually win.
SKINNY_TOKENS = 16
MAX_TOKENS = 64
# A packed12 weight has to be unpacked for a library, which pays only above this.
MAX_PACKED12_TOKENS = 256
# Positions within a row or a column are 32-bit, and a step may overshoot the end.
MAX_FEATURES = 2**30
# What a kernel can do besides, in the order of a label such as "norm+halves". See `Fusion`.
NEIGHBOURS = "norm", "halves", "gate", "residual"
# Ends the label where the weight is a `Stack`.
STACKED = "stacked"


@dataclass(frozen=True)
class Problem:
    """Everything that the choice of a tile and the compiled code depend on."""

    tokens: int
    out_features: int
    in_features: int
    dtype: str = "bfloat16"
    has_bias: bool = False
    # Whether every row of x and of the weight starts on a 16-byte boundary.
    rows_aligned: bool = True
    # Elements, or bytes of codes, from the end of one weight row to the start of the next.
    padding: int = 0
    # "dense", "packed12", or the label of a quantised format.
    format: str = DENSE
    # The label of its neighbours, if it has any.
    fusion: str = ""

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def fuses(self, neighbour: str) -> bool:
        return neighbour in self.fusion.split("+")

    @property
    def outputs(self) -> int:
        """Of each token."""
        return self.out_features // 2 if self.fuses("halves") else self.out_features

    @property
    def vectorised(self) -> bool:
        """Whether rows can be read 16 bytes at a time, and not element by element."""
        return self.rows_aligned and self.in_features % VECTOR_ELEMENTS == 0

    @property
    def quantisation(self) -> Format | None:
        return None if self.format in (DENSE, PACKED12) else format_of(self.format)

    @property
    def weight_bits(self) -> int:
        if form := self.quantisation:
            return form.bits
        return 12 if self.format == PACKED12 else 8 * ELEMENT_BYTES

    @property
    def weight(self) -> tuple[int, int, str]:
        """What a sweep is about: a tile that suits a weight suits it with any bias or padding."""
        return self.out_features, self.in_features, self.format

    @property
    def most_tokens(self) -> int:
        """The most that a kernel takes with such a weight."""
        if self.fusion:
            return SKINNY_TOKENS
        return {DENSE: MAX_TOKENS, PACKED12: MAX_PACKED12_TOKENS}.get(self.format, SKINNY_TOKENS)

    @property
    def is_always_raced(self) -> bool:
        """Else a kernel takes it only where a sweep has shown that to win."""
        return self.tokens <= SKINNY_TOKENS or self.format == PACKED12

    @property
    def row_bytes(self) -> int:
        """Without scales."""
        form, columns = self.quantisation, self.in_features
        return form.row_bytes(columns) if form else columns * self.weight_bits // 8

    @property
    def weight_bytes(self) -> int:
        return self.out_features * self.row_bytes

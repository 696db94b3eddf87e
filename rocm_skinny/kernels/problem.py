"""A matmul as the kernels see it: x (tokens, in) times the transpose of a weight (out, in)."""

from dataclasses import dataclass

from rocm_skinny.kernels.format import DENSE, Format, format_of

DTYPES = ("bfloat16", "float16")
ELEMENT_BYTES = 2
# One lane loads 16 bytes at a time.
VECTOR_BYTES = 16
VECTOR_ELEMENTS = VECTOR_BYTES // ELEMENT_BYTES
# Up to here every problem is raced against the stock path. Above, the libraries usually win.
SKINNY_TOKENS = 16
MAX_TOKENS = 64
# Positions within a row or a column are 32-bit, and a step may overshoot the end.
MAX_FEATURES = 2**30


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
    # "dense", or the label of a quantised format.
    format: str = DENSE

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def vectorised(self) -> bool:
        """Whether rows can be read 16 bytes at a time, and not element by element."""
        return self.rows_aligned and self.in_features % VECTOR_ELEMENTS == 0

    @property
    def quantisation(self) -> Format | None:
        return None if self.format == DENSE else format_of(self.format)

    @property
    def weight(self) -> tuple[int, int, str]:
        """What a sweep is about: a tile that suits a weight suits it with any bias or padding."""
        return self.out_features, self.in_features, self.format

    @property
    def most_tokens(self) -> int:
        """The most that a kernel takes with such a weight."""
        return MAX_TOKENS if self.format == DENSE else SKINNY_TOKENS

    @property
    def row_bytes(self) -> int:
        """Without scales."""
        form = self.quantisation
        return form.row_bytes(self.in_features) if form else self.in_features * ELEMENT_BYTES

    @property
    def weight_bytes(self) -> int:
        return self.out_features * self.row_bytes

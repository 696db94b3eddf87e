"""A matmul as the kernels see it: x (tokens, in) times the transpose of a weight (out, in)."""

from dataclasses import dataclass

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
    # Elements from the end of one weight row to the start of the next.
    padding: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def vectorised(self) -> bool:
        """Whether rows can be read 16 bytes at a time, and not element by element."""
        return self.rows_aligned and self.in_features % VECTOR_ELEMENTS == 0

    @property
    def weight_bytes(self) -> int:
        return self.out_features * self.in_features * ELEMENT_BYTES

"""The orders in which quantised weights lie in memory. The kernels read vLLM's in place.

Each is a permutation of index bits, lowest first: "n3" is bit 3 of the row, and "k0" is bit 0 of
the column. The bits that an order leaves out count whole blocks.
"""

from dataclasses import dataclass

Bits = tuple[str, ...]


def bits(names: str) -> Bits:
    return tuple(names.split())


def counting(axis: str, stop: int, start: int = 0) -> Bits:
    return tuple(f"{axis}{position}" for position in range(start, stop))


def of_axis(axis: str, names: Bits) -> Bits:
    return tuple(name for name in names if name[0] == axis)


@dataclass(frozen=True)
class Layout:
    """`codes` is by their width. The other orders permute rows, and may be empty."""

    codes: dict[int, Bits]
    # The blocks of one stretch of columns lie together, and not those of one row.
    tiled: bool = True
    group_scales: Bits = ()
    # Of the bias, and of the scales where a row has only one.
    row_values: Bits = ()
    packed_zeros: Bits = ()


LAYOUTS = {
    "rows": Layout({4: bits("k1 k2 k0"), 8: bits("k0 k1")}, tiled=False),
    "machete": Layout(
        {4: bits("n3 k3 k0 k4 k5 k1 k2 n0 n1 n2"), 8: bits("k0 n3 k3 k4 k5 k1 k2 n0 n1 n2")}
    ),
    "marlin": Layout(
        {4: bits("k3 n3 k0 n4 n5 k1 k2 n0 n1 n2"), 8: bits("k3 k0 n3 n4 n5 k1 k2 n0 n1 n2")},
        group_scales=bits("n3 n4 n5 n0 n1 n2"),
        row_values=bits("n0 n3 n4 n1 n2"),
        packed_zeros=bits("n4 n5 n3 n0 n1 n2"),
    ),
}
# Both sides of a tiled weight are multiples of this.
TILED_SIDE = 64

"""What packed12 would make of a checkpoint's linear layers. Reads one tensor at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from rocm_skinny.files import FileError
from rocm_skinny.kernels.format import StaysDense
from rocm_skinny.kernels.lossless import count_escapes
from rocm_skinny.kernels.packed import pack_losslessly
from rocm_skinny.tuning.checkpoint import read_shapes
from rocm_skinny.tuning.workload import linear_weights

# Fitted to one token on an H100: bytes a microsecond, and what a call costs besides.
_H100_RATE, _H100_DENSE_US, _H100_PACKED_US = 3.16e6, 3.0, 3.7


@dataclass
class Tally:
    """Of one kind of layer. A weight that stays dense counts with its own size."""

    layers: int = 0
    weights: int = 0
    dense_bytes: int = 0
    packed_bytes: int = 0
    escapes: int = 0
    most_in_a_row: int = 0
    reasons: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        for name in "layers", "weights", "dense_bytes", "packed_bytes", "escapes", "reasons":
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.most_in_a_row = max(self.most_in_a_row, other.most_in_a_row)

    @property
    def gain_at_most(self) -> float:
        return self.dense_bytes / self.packed_bytes

    @property
    def gain_on_h100(self) -> float:
        dense = self.reasons.total()
        calls = dense * _H100_DENSE_US + (self.layers - dense) * _H100_PACKED_US
        before = self.dense_bytes / _H100_RATE + self.layers * _H100_DENSE_US
        return before / (self.packed_bytes / _H100_RATE + calls)


def tally_checkpoint(files: list[Path], device: torch.device) -> dict[str, Tally]:
    """By the layers' own name and shape. Raises FileError, and ArithmeticError for a lost bit."""
    if not (names := linear_weights(read_shapes(files))):
        raise FileError(files[0].parent, "it has no unquantised linear layers")
    kinds: dict[str, Tally] = {}
    for name, weight in tqdm(_read(files, names), total=len(names), leave=False, disable=None):
        kind = "{} {}x{}".format(name.removesuffix(".weight").rpartition(".")[2], *weight.shape)
        kinds.setdefault(kind, Tally()).add(_tally(name, weight.to(device)))
    return kinds


def tensor_bytes(path: Path) -> int:
    """Of a sound safetensors file, where they are all that follows the header."""
    with path.open("rb") as file:
        return path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")


def _read(files: list[Path], names: set[str]) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                yield from (
                    (name, file.get_tensor(name)) for name in sorted(names & {*file.keys()})
                )
        except (SafetensorError, OSError) as error:
            raise FileError(path, f"damaged or cut off: {error}") from error


def _tally(name: str, weight: Tensor) -> Tally:
    sizes = 1, weight.numel(), weight.nbytes
    try:
        packed = pack_losslessly(weight)
    except StaysDense as reason:
        return Tally(*sizes, weight.nbytes, reasons=Counter([str(reason)]))
    if not torch.equal(packed.unpack().view(torch.int16), weight.view(torch.int16)):
        raise ArithmeticError(f"{name} does not survive packing. Please report this")
    return Tally(*sizes, packed.nbytes, count_escapes(packed.scales), packed.scales.shape[1] - 1)

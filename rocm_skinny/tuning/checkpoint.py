"""Read a model's sizes from safetensors headers or its config. No weight is read, no code run."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rocm_skinny.files import MAX_BYTES, FileError, check_size, read_json
from rocm_skinny.tuning.config import read_head_dim, read_model
from rocm_skinny.tuning.workload import Tensors, Workload, model_workloads

logger = logging.getLogger("rocm_skinny")
_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_OTHER_WEIGHTS = ".bin", ".pt", ".pth", ".ckpt", ".gguf"
# An fp32 checkpoint is served in 16 bits.
_UNQUANTISED = "BF16", "F16", "F32"


class _Tensor(Struct, gc=False):
    dtype: str
    shape: tuple[Annotated[int, Meta(ge=0, le=2**62)], ...]


class _Index(Struct):
    weight_map: dict[str, Annotated[str, Meta(pattern=r"^[^\x00-\x1f]+$")]]


def read_workloads(source: str, ranks: int) -> list[Workload]:
    """`source` is a folder, a safetensors file, a config or a hub name. Raises FileError."""
    if path := _local_path(source):
        files, config = _local_files(path)
        tensors = read_shapes(files) if files else None
    else:
        tensors, config = _read_hub(source)
    head_dim = 1
    if tensors is None:
        model = read_model(config)
        tensors, head_dim = model.tensors(), model.head_dim
    elif ranks > 1:
        try:
            head_dim = read_head_dim(config)
        except FileError as error:
            logger.warning("rocm_skinny assumes that no ranks share a key head: %s", error)
    try:
        return model_workloads(source, tensors, ranks, head_dim)
    except ValueError as error:
        raise FileError(source, error) from error


def weight_files(source: str) -> list[Path]:
    """A checkpoint's safetensors files. The hub's go into its cache. Raises FileError."""
    if not (path := _local_path(source)):
        import huggingface_hub as hub

        with _asking_the_hub(source):
            try:  # unlike a listing, a download also works offline, from the hub's cache
                names = _shards(Path(hub.hf_hub_download(source, _INDEX)))
            except hub.errors.EntryNotFoundError:
                names = [_WEIGHTS]
            return [Path(hub.hf_hub_download(source, name)) for name in names]
    if not (files := _local_files(path)[0]):
        raise FileError(path, "it holds no safetensors file, and no other kind is read")
    return files


def _local_path(source: str) -> Path | None:
    """None for a hub name."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    is_file_name = path.suffix in (".json", ".safetensors", *_OTHER_WEIGHTS)
    if is_file_name or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise FileError(source, "no such file or folder")
    return None


def _local_files(path: Path) -> tuple[list[Path], Path]:
    """The weights, and the config."""
    if path.suffix == ".safetensors" and path.is_file():
        return [path], path.with_name(_CONFIG)
    if path.name == _INDEX:
        path = path.parent
    if not path.is_dir():
        if path.suffix in _OTHER_WEIGHTS:
            raise FileError(path, "only safetensors files and configs are read")
        return [], path
    # macOS leaves a hidden file of the same ending beside each one that it copies.
    files = sorted(path.glob("[!.]*.safetensors"))
    # A folder may hold the weights a second time, or an adapter. transformers looks in this order.
    if path / _WEIGHTS in files:
        files = [path / _WEIGHTS]
    elif files and (path / _INDEX).exists():
        files = [path / name for name in _shards(path / _INDEX)]
    return files, path / _CONFIG


def _shards(index: Path) -> list[str]:
    return sorted(set(read_json(index, _Index).weight_map.values()))


def _read_hub(name: str) -> tuple[Tensors | None, Path]:
    import huggingface_hub as hub

    with _asking_the_hub(name):
        config, tensors = Path(hub.hf_hub_download(name, _CONFIG)), None
        with contextlib.suppress(
            hub.errors.NotASafetensorsRepoError, hub.errors.OfflineModeIsEnabled
        ):
            files = hub.get_safetensors_metadata(name).files_metadata.values()
            tensors = _unquantised({key: t for file in files for key, t in file.tensors.items()})
    return tensors, config


@contextlib.contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors, and its HTTP client's, share no base class
        cause = " ".join(str(error).split())[:300]
        raise FileError(name, f"not a path, and the hub says: {cause}") from error


def read_shapes(paths: list[Path]) -> Tensors:
    tensors: dict[str, _Tensor] = {}
    for path in paths:
        try:
            with path.open("rb") as file:
                start = file.read(8)
                length = min(int.from_bytes(start, "little"), MAX_BYTES + 1)
                header = file.read(length) if file.peek(1)[:1] == b"{" else b""
        except OSError as error:
            raise FileError(path, error.strerror) from error
        if start == b"version ":
            raise FileError(path, "a Git LFS pointer, not the weights; run `git lfs pull`")
        if not 0 < length == len(header):
            raise FileError(path, "not a safetensors file, or cut off within its header")
        tensors |= _parse_header(header, path)
    return _unquantised(tensors)


def _parse_header(header: bytes, path: Path) -> dict[str, _Tensor]:
    """Tensor by tensor, so that an error names one."""
    name, tensors, decode = "its header", {}, msgspec.json.Decoder(_Tensor).decode
    check_size(header, f"{path}: {name}")
    try:
        for name, text in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
            if name != "__metadata__":
                tensors[name] = decode(text)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise FileError(f"{path}: {name}", error) from error
    return tensors


def _unquantised(tensors: dict[str, Any]) -> Tensors:
    return {name: tuple(t.shape) for name, t in tensors.items() if t.dtype in _UNQUANTISED}

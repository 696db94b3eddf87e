"""Read a model's sizes from safetensors headers or a config. No weight is read and no code run."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from rocm_skinny.files import MAX_BYTES, FileError, convert, parse_json, read_json
from rocm_skinny.kernels.problem import MAX_FEATURES
from rocm_skinny.tuning.cases import Model
from rocm_skinny.tuning.workload import Tensors, Workload, model_workloads

_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
# An fp32 checkpoint is served in 16 bits.
_UNQUANTISED = "BF16", "F16", "F32"
_Size = Annotated[int, Meta(gt=0, le=MAX_FEATURES)]


class _Tensor(Struct):
    dtype: str
    shape: tuple[Annotated[int, Meta(ge=0, le=2**62)], ...]


class _Index(Struct):
    weight_map: dict[str, str]


class _Config(Struct):
    """The fields of Llama's config and its many relatives'."""

    num_hidden_layers: Annotated[int, Meta(gt=0, le=4096)]
    hidden_size: _Size
    intermediate_size: _Size
    num_attention_heads: _Size
    vocab_size: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    num_experts: Annotated[int, Meta(ge=0)] | None = None
    num_local_experts: Annotated[int, Meta(ge=0)] | None = None
    attention_bias: bool | None = None
    model_type: str = ""

    def model(self) -> Model:
        return Model(
            self.num_hidden_layers,
            self.hidden_size,
            self.intermediate_size,
            self.num_attention_heads,
            self.num_key_value_heads or self.num_attention_heads,
            self.head_dim or self.hidden_size // self.num_attention_heads,
            self.vocab_size,
            experts=self.num_experts or self.num_local_experts or 0,
            qkv_bias=bool(self.attention_bias) or self.model_type.startswith("qwen2"),
        )


def read_workloads(source: str, ranks: int) -> list[Workload]:
    """`source` is a folder, a safetensors file, a config or a hub name. Raises FileError."""
    if path := _local_path(source):
        files, config = _local_files(path)
        tensors = read_shapes(files) if files else None
    else:
        tensors, config = _read_hub(source)
    head_dim = 1
    if tensors is None:
        model = _read_config(config)
        tensors, head_dim = model.tensors(), model.head_dim
    else:
        with contextlib.suppress(FileError):  # it is needed only where ranks share a head
            head_dim = _read_config(config).head_dim
    try:
        return model_workloads(source, tensors, ranks, head_dim)
    except ValueError as error:
        raise FileError(source, error) from error


def weight_files(source: str) -> list[Path]:
    """A checkpoint's safetensors files. The hub's go into its cache. Raises FileError."""
    if not (path := _local_path(source)):
        import huggingface_hub as hub

        with _asking_the_hub(source):
            names = hub.get_safetensors_metadata(source).files_metadata
            return [Path(hub.hf_hub_download(source, name)) for name in names]
    if not (files := _local_files(path)[0]):
        raise FileError(source, "it holds no safetensors file")
    return files


def _local_path(source: str) -> Path | None:
    """None for a hub name."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise FileError(source, "no such file or folder")
    return None


def _local_files(path: Path) -> tuple[list[Path], Path]:
    """The weights, and the config."""
    if path.suffix == ".safetensors" and path.is_file():
        return [path], path.with_name(_CONFIG)
    if path.name == _INDEX:
        path = path.parent
    if not path.is_dir():
        return [], path
    files = sorted(path.glob("*.safetensors"))
    if files and (path / _INDEX).exists():  # a folder may hold the weights a second time
        names = set(read_json(path / _INDEX, _Index).weight_map.values())
        files = [path / name for name in sorted(names)]
    return files, path / _CONFIG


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
        raise FileError(name, f"not a preset or a path, and the hub says: {cause}") from error


def read_shapes(paths: list[Path]) -> Tensors:
    tensors: dict[str, _Tensor] = {}
    for path in paths:
        try:
            with path.open("rb") as file:
                start = file.read(8)
                length = int.from_bytes(start, "little")
                header = file.read(length) if length <= MAX_BYTES else b""
        except OSError as error:
            raise FileError(path, error.strerror) from error
        if start == b"version ":
            raise FileError(path, "a Git LFS pointer, not the weights; run `git lfs pull`")
        if not 0 < length == len(header):
            raise FileError(path, "not a safetensors file, or cut off within its header")
        fields = parse_json(header, dict[str, Any], path)
        fields.pop("__metadata__", None)
        tensors |= {name: convert(t, _Tensor, f"{path}: {name}") for name, t in fields.items()}
    return _unquantised(tensors)


def _unquantised(tensors: dict[str, Any]) -> Tensors:
    return {name: tuple(t.shape) for name, t in tensors.items() if t.dtype in _UNQUANTISED}


def _read_config(path: Path) -> Model:
    fields = read_json(path, dict[str, Any])
    if isinstance(text := fields.get("text_config"), dict):
        fields |= text
    return convert(fields, _Config, path).model()

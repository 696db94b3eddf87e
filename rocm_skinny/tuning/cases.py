"""The shapes that the benchmark, the sweep and the tests share, as (out_features, in_features)."""

from dataclasses import dataclass

Shape = tuple[int, int]

REFERENCE_SHAPES: tuple[Shape, ...] = (
    (1152, 896),
    (896, 4864),
    (4096, 1024),
    (1024, 2048),
    (6144, 1024),
    (2560, 4096),
    (6144, 4096),
    (4096, 4096),
    (4096, 14336),
    (28672, 4096),
    (151936, 1024),
)


@dataclass(frozen=True)
class Model:
    """A decoder's sizes. With experts, `intermediate` is the width of one."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    experts: int = 0

    def shapes(self) -> list[Shape]:
        """Its layers as vLLM fuses them and as transformers keeps them apart."""
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        from_hidden = [query + 2 * key, query, key, 2 * self.intermediate, self.intermediate]
        from_hidden += [self.vocab, self.experts] if self.experts else [self.vocab]
        shapes = [(out_features, self.hidden) for out_features in from_hidden]
        return sorted({*shapes, (self.hidden, query), (self.hidden, self.intermediate)})


MODELS = {
    "smollm2-135m": Model(30, 576, 1536, 9, 3, 64, 49152),
    "qwen2.5-0.5b": Model(24, 896, 4864, 14, 2, 64, 151936),
    "qwen3-0.6b": Model(28, 1024, 3072, 16, 8, 128, 151936),
    "qwen3-1.7b": Model(28, 2048, 6144, 16, 8, 128, 151936),
    "qwen3-4b": Model(36, 2560, 9728, 32, 8, 128, 151936),
    "qwen3-8b": Model(36, 4096, 12288, 32, 8, 128, 151936),
    "qwen3-32b": Model(64, 5120, 25600, 64, 8, 128, 151936),
    "qwen3-30b-a3b": Model(48, 2048, 768, 32, 4, 128, 151936, experts=128),
    "llama-3.2-1b": Model(16, 2048, 8192, 32, 8, 64, 128256),
    "llama-3.1-8b": Model(32, 4096, 14336, 32, 8, 128, 128256),
    "gemma-3-4b": Model(34, 2560, 10240, 8, 4, 256, 262208),
    "mistral-7b": Model(32, 4096, 14336, 32, 8, 128, 32768),
    "gpt-oss-20b": Model(24, 2880, 2880, 64, 8, 64, 201088, experts=32),
}

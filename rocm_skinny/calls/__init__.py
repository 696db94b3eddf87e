"""How a call of `linear` reaches a kernel: eagerly, in parts, or through a compiled graph."""

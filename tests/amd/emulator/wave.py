"""One wave's registers, and what each instruction does to them."""

import re

import numpy as np

from tests.amd.emulator.arithmetic import (
    WIDE_OPERATIONS,
    bits,
    compare,
    compute,
    half,
    half_bits,
    real,
    signed,
)
from tests.amd.emulator.assembly import Fault, operand

LANES = 32
LANE = np.arange(LANES)
VCC, EXEC = operand("vcc_lo"), operand("exec_lo")
_WORD = 0xFFFFFFFF
# A NaN in every format, so that a register that was never written shows in the result.
_POISON = 0xFFC0FFC0
_MOST_INSTRUCTIONS = 10**6


def _flags(text):
    return list(map(int, re.findall(r"\d", text)))


def _fma_of_halves(sources, upper):
    a, b, c = (half(source >> 16 * flag) for source, flag in zip(sources, upper, strict=True))
    return half_bits(a * b + c)


class Wave:
    def __init__(self, memory, scalars):
        self.memory, self.scc = memory, None
        self.s, self.v = [_POISON] * 128, np.full((256, LANES), _POISON, np.uint32)
        self.v[0] = LANE
        for name, value in {"exec_lo": _WORD, **scalars}.items():
            self.put(operand(name), value)

    def run(self, program, labels):
        at = 0
        for _ in range(_MOST_INSTRUCTIONS):
            line, operations = program[at]
            at += 1
            try:
                # Both halves of a dual instruction read before either writes.
                writes = []
                for name, operands, modifiers in operations:
                    unit, _, rest = name.partition("_")
                    if name == "s_endpgm":
                        return
                    if "branch" in name:
                        at = labels[operands[0].value] if self.taken(rest) else at
                    elif unit == "s":
                        self.scalar(rest, operands)
                    elif unit == "v":
                        writes += self.vector(rest, operands, modifiers)
                    elif name == "ds_bpermute_b32":
                        writes += self.gather(operands, modifiers)
                    else:
                        writes += self.access(name, operands, modifiers)
                for target, values, lanes in writes:
                    self.write(target, values, lanes)
            except KeyError:
                raise Fault(f"unknown instruction: {line}") from None
            except Fault as fault:
                raise Fault(f"{line}: {fault}") from None
        raise Fault("the program does not end")

    def get(self, source):
        """A scalar operand, as an int."""
        if source.kind == "s":
            return sum(self.s[source.value + i] << 32 * i for i in range(source.words))
        return int(bits(np.array(source.value))) if source.kind == "float" else source.value

    def put(self, target, value):
        for i in range(target.words if target.kind == "s" else 0):
            self.s[target.value + i] = int(value) >> 32 * i & _WORD
        if target == EXEC:
            self.active = self.mask(EXEC)

    def mask(self, source):
        return self.get(source) >> LANE & 1 == 1

    def put_mask(self, target, flags):
        self.put(target, ((flags & self.active).astype(np.int64) << LANE).sum())

    def read(self, source, word=0):
        """Any operand, in each lane."""
        if source.kind != "v":
            return np.full(LANES, self.get(source) >> 32 * word & _WORD, np.uint32)
        values = self.v[source.value + word] ^ np.uint32(source.negated << 31)
        return values >> 16 if source.half == "h" else values

    def read_wide(self, source):
        return self.read(source, 1).astype(np.int64) << 32 | self.read(source)

    def write(self, target, values, lanes):
        """`values` has a row for each of the target's words."""
        old = self.v[target.value : target.value + target.words]
        if target.half == "l":
            values = old & 0xFFFF0000 | values & 0xFFFF
        elif target.half == "h":
            values = old & 0xFFFF | values << 16
        np.copyto(old, values, where=lanes)

    def condition(self):
        if self.scc is None:
            raise Fault("SCC comes from an instruction whose SCC is not modelled")
        return self.scc

    def taken(self, name):
        return {
            "branch": lambda: True,
            "cbranch_scc0": lambda: not self.condition(),
            "cbranch_scc1": self.condition,
            "cbranch_execz": lambda: not self.active.any(),
            "cbranch_execnz": self.active.any,
            "cbranch_vccz": lambda: not self.get(VCC),
            "cbranch_vccnz": lambda: self.get(VCC),
        }[name]()

    def scalar(self, name, operands):
        target, values = operands[0], [self.get(source) for source in operands]
        if match := re.fullmatch(r"(add|mul|mov|cmp)k(_\w*i32)", name):
            literal = (values[1] & 0xFFFF ^ 0x8000) - 0x8000
            values = [values[0]] * (2 if match[1] in ("add", "mul") else 1) + [literal]
            name = (match[1] + match[2]).replace("mov_i", "mov_b")
        if name.startswith("bitset"):
            values.append(values[0])
        words = [np.array([value & _WORD], np.uint32) for value in values]
        if name.startswith("load_b"):
            data = self.memory.read(np.array([values[1] + values[2]]), 4 * target.words)
            self.put(target, int.from_bytes(data.tobytes(), "little"))
        elif name.startswith("cmp_"):
            self.scc = bool(compare(name[4:], *words)[0])
        elif name == "cselect_b32":
            self.put(target, values[1] if self.condition() else values[2])
        elif name == "and_saveexec_b32":
            self.put(target, self.get(EXEC))
            self.put(EXEC, self.get(EXEC) & values[1])
            self.scc = self.active.any()
        elif match := re.fullmatch("(add|sub)(c|b|_ci)?_u32", name):
            second = int(words[2][0]) + bool(match[2] and self.condition())
            total = int(words[1][0]) + (second if match[1] == "add" else -second)
            self.put(target, total)
            self.scc = not 0 <= total <= _WORD
        else:
            wide = WIDE_OPERATIONS.get(name)
            self.put(target, wide(*values[1:]) if wide else compute(name, *words[1:])[0])
            if re.match("and|or|xor|lsh|ashr|bfe", name):
                self.scc = self.get(target) != 0
            elif re.match("add_i|sub_i|min", name):
                self.scc = None

    def vector(self, name, operands, modifiers):
        """Returns its writes to vector registers, as (target, values, lanes)."""
        target, sources = operands[0], [self.read(source) for source in operands[1:]]
        lanes = self.active
        if any(source.negated for source in operands) and name not in ("fma_f32", "mul_f32"):
            raise KeyError(name)  # elsewhere the sign may lie in another bit
        if match := re.fullmatch(r"cmp(x?)_(\w+)", name):
            read = self.read_wide if name.endswith("64") else self.read
            flags = compare(match[2], *map(read, operands[-2:]))
            self.put_mask(EXEC if match[1] else target, flags)
            return []
        if name == "readlane_b32":
            self.put(target, sources[0][self.get(operands[2])])
            return []
        if (wide := self.wide_result(name, operands, sources)) is not None:
            return [(target, np.stack([wide, wide >> 32]).astype(np.uint32)[: target.words], lanes)]
        if "row_shr" in modifiers:  # DPP: the first source comes from a lower lane of its 16
            if (modifiers["row_mask"], modifiers["bank_mask"]) != ("0xf", "0xf"):
                raise KeyError(name)
            origin = LANE - int(modifiers["row_shr"])
            valid = (origin // 16 == LANE // 16) & lanes[origin]
            sources[0] = np.where(valid, sources[0][origin], np.uint32(0))
            lanes = lanes & (valid | ("bound_ctrl" in modifiers))
        if name.startswith("cndmask_b"):
            choice = operands[3] if operands[3:] else VCC  # a dual instruction does not name it
            result = np.where(self.mask(choice), sources[1], sources[0])
        elif name == "div_scale_f32":  # as for operands that are far from fp32's limits
            self.put(operands[1], 0)
            result = sources[1]
        elif name == "permlanex16_b32":
            selectors = np.where(LANE & 8, sources[2], sources[1])
            result = sources[0][~LANE & 16 | selectors >> LANE % 8 * 4 & 15]
        elif name in ("fma_mix_f32", "fma_mixlo_f16"):
            a, b, c = (self.mixed(operands[1 + i], i, modifiers) for i in range(3))
            result = (bits if name == "fma_mix_f32" else half_bits)(a * b + c)
        elif name == "pk_fma_f16" and all(source.kind != "float" for source in operands):
            low = _fma_of_halves(sources, _flags(modifiers.get("op_sel", "000")))
            high = _fma_of_halves(sources, _flags(modifiers.get("op_sel_hi", "111")))
            result = low | high << 16
        elif modifiers.keys() & {"op_sel", "op_sel_hi"}:
            raise KeyError(name)
        elif re.search("acc_|fmac_", name):
            result = compute(name.replace("acc_", "_"), *sources, self.read(target))
        else:
            result = compute(name, *sources)
        if not target.half and re.fullmatch(
            r"(?!cvt_[uf]32|dot2).*(_[bu]16|cvt_f16_f32|lo_f16)", name
        ):
            target = target._replace(half="l")  # a 16-bit result leaves the upper half alone
        return [(target, result[None], lanes)]

    def wide_result(self, name, operands, sources):
        """The 64-bit result of the instructions that compute addresses; None for the others."""
        if name == "lshlrev_b64":
            return self.read_wide(operands[2]) << (sources[0] & 63)
        if name == "mad_i64_i32":
            return signed(sources[1]) * signed(sources[2]) + self.read_wide(operands[4])
        if name == "mad_u64_u32":
            return sources[1].astype(np.int64) * sources[2] + self.read_wide(operands[4])
        if name in ("add_co_u32", "add_co_ci_u32"):
            carry = self.mask(operands[4]) if operands[4:] else 0
            total = sources[1].astype(np.int64) + sources[2] + carry
            self.put_mask(operands[1], total > _WORD)
            return total
        if name == "sub_co_u32":
            self.put_mask(operands[1], sources[1] < sources[2])
            return sources[1].astype(np.int64) - sources[2]
        return None

    def mixed(self, source, position, modifiers):
        """A source of v_fma_mix: fp32, or either half of a word as fp16."""
        upper, is_half = (
            _flags(modifiers.get(key, "000"))[position] for key in ("op_sel", "op_sel_hi")
        )
        if source.kind == "float":
            return np.full(LANES, source.value)
        return half(self.read(source) >> 16 * upper) if is_half else real(self.read(source))

    def gather(self, operands, modifiers):
        """Each lane reads the lane at its byte address, or 0 if that one is off."""
        target, where, source = operands
        origin = (self.read(where) + int(modifiers.get("offset", "0"), 0)) // 4 % LANES
        return [(target, (self.read(source) * self.active)[None, origin], self.active)]

    def access(self, name, operands, modifiers):
        match = re.fullmatch(r"(global|buffer)_(load|store)_(d16_hi_|d16_)?[bu](16|32|128)", name)
        if not match:
            raise KeyError(name)
        space, direction, part, width = match.groups()
        data, where, base = operands[:3]
        if (space, direction) == ("global", "store"):
            data, where = where, data
        if part:
            data = data._replace(half="h" if "hi" in part else "l")
        size, lanes, offset = int(width) // 8, self.active, int(modifiers.get("offset", "0"), 0)
        addresses = self.read(where).astype(np.int64) + offset
        if space == "buffer":  # lanes beyond the descriptor's size are dropped: Triton's masking
            descriptor, addresses = self.get(base), addresses & _WORD
            lanes = lanes & (addresses + size <= descriptor >> 64 & _WORD)
            addresses += descriptor % 2**48 + self.get(operands[3])
        elif base.kind == "null":
            addresses = self.read_wide(where) + offset
        else:
            addresses += self.get(base)
        words = np.zeros((LANES, data.words), np.uint32)
        if direction == "store":
            words[:] = np.stack([self.read(data, word) for word in range(data.words)], 1)
            if lanes.any():
                self.memory.write(addresses[lanes], words.view(np.uint8)[lanes, :size])
            return []
        if lanes.any():
            words.view(np.uint8)[lanes, :size] = self.memory.read(addresses[lanes], size)
        return [(data, words.T, self.active)]

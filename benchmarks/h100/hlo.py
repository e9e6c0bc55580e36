"""Estimates one device's launches, FLOPs and memory traffic from a compiled GPU program's HLO."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.h100 import card

# The trip count assumed for a loop with a data-dependent condition. NMS is the only such loop.
# On 64 images of COCO val, NMS of the detector's boxes took at most 3.
DYNAMIC_TRIP_COUNT = 4

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*?)\)(.*)", re.M)
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"(all-[a-z]+(?:-all)?|reduce-scatter|collective-[a-z]+)(?:-start)?")
# These only alias memory, or wait for an earlier launch.
_NO_LAUNCH = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|opt-barrier|.*-done"
)
_LOOKUP_OPCODES = ("gather", "dynamic-slice", "slice")


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def get_callee(self, role: str) -> str:
        return re.search(rf"\b{role}=%([^\s,]+)", self.attributes)[1]


Computation = dict[str, Instruction]


class ProgramCost(NamedTuple):
    launch_count: int
    loops: list[tuple[int, int]]  # Each loop's trip count, and its launches per trip.
    collectives: dict[str, int]
    flops: int  # Of matrix products and convolutions.
    byte_count: int
    seconds: float  # Roofline: each launch is bound by its FLOPs or its bytes at the peak rates.


def estimate_cost(text: str, dynamic_trip_count: int = DYNAMIC_TRIP_COUNT) -> ProgramCost:
    program = _Program(text, dynamic_trip_count)
    launch_count = flops = byte_count = seconds = 0
    collectives = collections.Counter[str]()
    for run_count, instruction, computation in program.iter_launches(program.entry):
        if collective := _COLLECTIVE.fullmatch(instruction.opcode):
            collectives[collective[1]] += run_count
        products, launch_bytes = (
            program.get_products(instruction, computation),
            program.count_bytes(instruction, computation),
        )
        compute_seconds = sum(
            product_flops / card.PEAK_FLOPS[precision] for product_flops, precision in products
        )
        launch_count += run_count
        flops += run_count * sum(product_flops for product_flops, _ in products)
        byte_count += run_count * launch_bytes
        seconds += run_count * max(compute_seconds, launch_bytes / card.BYTES_PER_SECOND)
    return ProgramCost(launch_count, program.loops, dict(collectives), flops, byte_count, seconds)


class _Program:
    def __init__(self, text: str, dynamic_trip_count: int) -> None:
        self._dynamic_trip_count, self._computations = dynamic_trip_count, dict[str, Computation]()
        self.loops: list[tuple[int, int]] = []
        for is_entry, name, body in _COMPUTATION.findall(text):
            self._computations[name] = {
                result: Instruction(shape, opcode, re.findall(r"[^\s,%/]+(?=,|$)", operands), rest)
                for result, shape, opcode, operands, rest in _INSTRUCTION.findall(body)
            }
            if is_entry:
                self.entry = name

    def iter_launches(self, name: str) -> Iterator[tuple[int, Instruction, Computation]]:
        """Yields each kernel, copy and collective, with how often it runs."""
        computation = self._computations[name]
        for instruction in computation.values():
            if instruction.opcode == "while":
                trip_count, body_launches = (
                    self._get_trip_count(instruction),
                    [*self.iter_launches(instruction.get_callee("body"))],
                )
                if "known_trip_count" not in instruction.attributes:
                    body_launches += self.iter_launches(instruction.get_callee("condition"))
                self.loops.append((trip_count, sum(run_count for run_count, *_ in body_launches)))
                yield from (
                    (trip_count * run_count, *launch) for run_count, *launch in body_launches
                )
            elif instruction.opcode == "call":
                yield from self.iter_launches(instruction.get_callee("to_apply"))
            elif instruction.opcode == "async-start":
                yield from self.iter_launches(instruction.get_callee("calls"))
            elif instruction.opcode == "conditional":  # Its longest branch.
                names = re.findall(r"%([^\s,}]+)", instruction.attributes)
                branches = [
                    [*self.iter_launches(branch)]
                    for branch in names
                    if branch in self._computations
                ]
                yield from max(branches, key=len)
            elif not _NO_LAUNCH.fullmatch(instruction.opcode):
                yield 1, instruction, computation

    def get_products(
        self, instruction: Instruction, computation: Computation
    ) -> list[tuple[int, str]]:
        """Returns the FLOPs and the precision of each product in a launch."""
        attributes = instruction.attributes
        if instruction.opcode == "fusion":
            fused = self._computations[instruction.get_callee("calls")]
            return [
                product for part in fused.values() for product in self.get_products(part, fused)
            ]
        if axes := re.search(r'lhs_contracting_dim\w+"?[=:][{\[]([\d,"]*)', attributes):
            left = _parse_dimensions(computation[instruction.operands[0]].shape)
            depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes[1]))
        elif labels := re.search(r"dim_labels=\w+_(\w+)->", attributes):  # A convolution.
            kernel = _parse_dimensions(computation[instruction.operands[1]].shape)
            depth = math.prod(kernel) // kernel[labels[1].index("o")]
        else:
            return []
        precision = "float32" if "highest" in attributes.lower() else "tensorfloat32"
        if computation[instruction.operands[0]].shape.startswith("bf16"):
            precision = "bfloat16"
        return [(2 * depth * math.prod(_parse_dimensions(instruction.shape)), precision)]

    def count_bytes(self, instruction: Instruction, computation: Computation) -> int:
        """Returns the bytes that a launch reads and writes. A lookup reads only its rows."""
        if instruction.opcode != "fusion":
            # A library's call returns its workspace after its result.
            is_library = instruction.opcode == "custom-call"
            written_bytes = _count_shape_bytes(instruction.shape, first_only=is_library)
            return written_bytes + sum(
                _count_shape_bytes(computation[name].shape) for name in instruction.operands
            )
        fused, total = (
            self._computations[instruction.get_callee("calls")],
            _count_shape_bytes(instruction.shape),
        )
        for name, parameter in fused.items():
            if parameter.opcode == "parameter":
                readers = [part for part in fused.values() if name in part.operands]
                is_lookup = all(part.opcode in _LOOKUP_OPCODES for part in readers)
                read_bytes = (
                    sum(_count_shape_bytes(part.shape) for part in readers)
                    if is_lookup
                    else math.inf
                )
                total += min(read_bytes, _count_shape_bytes(parameter.shape))
        return total

    def _get_trip_count(self, loop: Instruction) -> int:
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)
        return int(known[1]) if known else self._dynamic_trip_count


def _parse_dimensions(shape: str) -> list[int]:
    """Returns the dimensions of an array shape, or of the first array in a tuple shape."""
    return [int(size) for size in _ARRAY.search(shape)[3].split(",") if size]


def _count_shape_bytes(shape: str, *, first_only: bool = False) -> int:
    arrays = _ARRAY.findall(shape)[: 1 if first_only else None]
    return sum(
        int(bits or 8) * math.prod(int(size) for size in sizes.split(",") if size) // 8
        for _, bits, sizes in arrays
    )

"""Finds the loops in a kernel's machine code (SASS), and counts their instructions.

An SM issues a fixed number of instructions a clock. So the length of a hot loop bounds a kernel's
speed, and it can be read without a GPU.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

WARP_LANES = 32

_LABEL = re.compile(r"(\.L_\w+):")
_INSTRUCTION = re.compile(
    r"\s+/\*[0-9a-f]+\*/\s+(?P<guard>@!?U?P\w+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);"
)
_BRANCH_TARGET = re.compile(r"`\((\.L_\w+)\)")
_PREDICATE_OPERAND = re.compile(r"\bU?P\d\b")


@dataclass(frozen=True)
class Loop:
    """The instructions in a loop's body. Both sides of a branch in the body are counted."""

    opcodes: tuple[str, ...]  # with their modifiers, as in LDG.E.128
    warps: int

    def __len__(self):
        return len(self.opcodes)

    def instructions_per(self, elements):
        """Returns the instructions that all lanes issue for each of an iteration's elements."""
        return len(self) * self.warps * WARP_LANES / elements

    @property
    def mix(self):
        """Counts the instructions by name, without their modifiers."""
        return Counter(opcode.partition(".")[0] for opcode in self.opcodes)

    @property
    def spills(self):
        """Counts the loads and stores of local memory, which is where registers spill to."""
        return self.mix["LDL"] + self.mix["STL"]

    @property
    def unpipelined_loads(self):
        """Counts the loads from global memory to registers. Pipelined ones go to shared memory."""
        return self.mix["LDG"] + self.mix["LD"]

    @property
    def barriers(self):
        return self.mix["BAR"]

    @property
    def tensor_core_opcodes(self):
        return frozenset(opcode for opcode in self.opcodes if _uses_tensor_cores(opcode))


def hot_loops(sass, warps):
    """Returns the innermost loops that use the tensor cores, in the order of the code.

    For a kernel with no such loop, it returns all innermost loops. `sass` is what nvdisasm prints.
    """
    opcodes, successors = _read(sass)
    bodies = _loop_bodies(successors)
    multiplying = [body for body in bodies if any(_uses_tensor_cores(opcodes[i]) for i in body)]
    bodies = multiplying or bodies
    innermost = [body for body in bodies if not any(other < body for other in bodies)]
    return [Loop(tuple(opcodes[index] for index in sorted(body)), warps) for body in innermost]


def _uses_tensor_cores(opcode):
    return opcode.partition(".")[0].endswith("MMA")


def _read(sass):
    """Returns each instruction's opcode, and the indices of those that may run right after it."""
    instructions = []
    labels = {}
    for line in sass.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif instruction := _INSTRUCTION.match(line):
            instructions.append(instruction)

    successors = []
    for index, instruction in enumerate(instructions):
        opcode = instruction["opcode"]
        name = opcode.partition(".")[0]
        operands = instruction["operands"]
        is_conditional = instruction["guard"] or _PREDICATE_OPERAND.search(operands)
        always_leaves = name in ("BRA", "EXIT", "RET") and not is_conditional
        following = [] if always_leaves and ".DIV" not in opcode else [index + 1]
        if name == "BRA":
            following.append(labels[_BRANCH_TARGET.search(operands)[1]])
        successors.append([other for other in following if other < len(instructions)])
    return [instruction["opcode"] for instruction in instructions], successors


def _loop_bodies(successors):
    """Returns the indices of each loop's instructions.

    A branch backwards does not always close a loop: the compiler moves rare paths to the kernel's
    end, and they branch back. It closes one only if every path to it passes its target.
    """
    predecessors = defaultdict(list)
    for index, following in enumerate(successors):
        for other in following:
            predecessors[other].append(index)

    bodies = defaultdict(set)  # by the loop's first instruction
    for index, following in enumerate(successors):
        for target in following:
            if target < index:
                body = _leading_to(index, predecessors, stop_at=target)
                is_reached_only_through_target = target == 0 or 0 not in body
                if target in body and is_reached_only_through_target:
                    bodies[target] |= body
    return [bodies[first] for first in sorted(bodies)]


def _leading_to(last, predecessors, stop_at):
    """Returns the instructions on the paths to `last`, followed backwards as far as `stop_at`."""
    found = {last}
    pending = [last]
    while pending:
        for index in predecessors[pending.pop()]:
            if index not in found:
                found.add(index)
                if index != stop_at:
                    pending.append(index)
    return found

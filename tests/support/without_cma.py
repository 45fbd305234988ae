"""Runs a Python script for which process_vm_writev fails, as under a strict seccomp profile."""

import ctypes
import errno
import platform
import runpy
import struct
import sys

WITHOUT_CMA = [sys.executable, "-P", __file__]
_PROCESS_VM_WRITEV = {"x86_64": 311, "aarch64": 271}
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_SECCOMP_RET_ERRNO = 0x50000
_SECCOMP_RET_ALLOW = 0x7FFF0000
_SYSCALL_NUMBER_OFFSET = 0
_BPF_LOAD_WORD = 0x20
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_RETURN = 0x06


def _forbid_cma():
    # Each is an opcode, the instructions to skip if true and if false, and an operand.
    instructions = [
        (_BPF_LOAD_WORD, 0, 0, _SYSCALL_NUMBER_OFFSET),
        (_BPF_JUMP_IF_EQUAL, 0, 1, _PROCESS_VM_WRITEV[platform.machine()]),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ERRNO | errno.EPERM),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ALLOW),
    ]
    packed = b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    code = ctypes.create_string_buffer(packed)
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program) == 0


if __name__ == "__main__":
    _forbid_cma()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")

"""Builds the seccomp filter, which blocks the system calls that could evade a program's limits."""

import errno
import mmap
import struct

# The values are the kernel's AUDIT_ARCH codes. Each pair of system call numbers below is in this
# order of machines, with None where a machine lacks the call.
MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

_REFUSED = {
    # Resource limits apply to each process, so a second process would double them.
    "fork": (57, None),
    "vfork": (58, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    # These calls hold memory outside the address space, or state that the next program would find.
    "memfd_create": (319, 279),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "vmsplice": (278, 75),
    "inotify_init": (253, None),
    "inotify_init1": (294, 26),
    "fanotify_init": (300, 262),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These calls could change the sandbox's process 1, from which later programs inherit.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "setpriority": (141, 140),
    "ioprio_set": (251, 30),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    # A network namespace does not confine every kind of socket.
    "socket": (41, 198),
    # These calls reach parts of the kernel that no solution needs.
    "unshare": (272, 97),
    "setns": (308, 268),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "syslog": (103, 116),
}
_CLONE, _MMAP, _PRLIMIT = (56, 220), (9, 222), (302, 261)
# Calls from this number on, such as clone3 and io_uring, get ENOSYS. libc then uses older calls.
_FIRST_RECENT_CALL = 424
_CLONE_THREAD = 0x10000
_SHARED_ANONYMOUS = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16


def _step(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    """Return one classic BPF instruction, laid out as the kernel's `struct sock_filter`."""
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)


_ALLOW = _step(_RETURN, 0x7FFF0000)
_REFUSE = _step(_RETURN, 0x50000 | errno.EPERM)
_UNKNOWN = _step(_RETURN, 0x50000 | errno.ENOSYS)


def seccomp_filter(machine: str) -> bytes:
    """Return the filter's BPF program for `machine`, which is a key of MACHINES."""
    column = list(MACHINES).index(machine)
    steps = [_step(_LOAD, _MACHINE_AT), _step(_IF_EQUAL, MACHINES[machine], 1, 0), _UNKNOWN]
    steps += [_step(_LOAD, _NUMBER_AT), _step(_IF_AT_LEAST, _FIRST_RECENT_CALL, 0, 1), _UNKNOWN]
    for numbers in _REFUSED.values():
        if (number := numbers[column]) is not None:
            steps += [_step(_IF_EQUAL, number, 0, 1), _REFUSE]
    # clone may start a thread, but not a process.
    steps += _by_argument(_CLONE[column], 0, _CLONE_THREAD, _CLONE_THREAD, _ALLOW, _REFUSE)
    # prlimit may act only on process 0, which means the caller itself.
    steps += _by_argument(_PRLIMIT[column], 0, 0xFFFFFFFF, 0, _ALLOW, _REFUSE)
    # A shared anonymous mapping keeps all its pages while any one is mapped, evading RLIMIT_AS.
    steps += _by_argument(_MMAP[column], 3, _SHARED_ANONYMOUS, _SHARED_ANONYMOUS, _REFUSE, _ALLOW)
    return b"".join([*steps, _ALLOW])


def _by_argument(
    call: int, position: int, mask: int, value: int, if_equal: bytes, otherwise: bytes
) -> list[bytes]:
    """Return instructions that decide `call` by whether `arguments[position] & mask == value`."""
    steps = [_step(_LOAD, _ARGUMENTS_AT + 8 * position), _step(_AND, mask)]
    steps += [_step(_IF_EQUAL, value, 0, 1), if_equal, otherwise]
    return [_step(_IF_EQUAL, call, 0, len(steps)), *steps]

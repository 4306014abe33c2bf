"""Runs an entry's machine code, with no need for numba."""

import ctypes
import pickle
from collections.abc import Callable

import llvmlite.binding as llvm

SYMBOL = "kvsim_entry"
"""The one exported function. It takes two words for each argument: an int, or an address and a length. It
writes its result over the first word, and returns the exception that it raised, or null."""


class _Raised(ctypes.Structure):
    """How numba's record of an exception begins."""

    _fields_ = (("pickled", ctypes.c_void_p), ("size_bytes", ctypes.c_int32))


_Entry = ctypes.CFUNCTYPE(ctypes.POINTER(_Raised), ctypes.POINTER(ctypes.c_int64))
_engines: list[llvm.ExecutionEngine] = []  # each owns the memory of its code


def load(machine_code: bytes) -> Callable[[list[int]], int]:
    """`machine_code` is a pickled list of object files."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    for part in pickle.loads(machine_code):
        engine.add_object_file(llvm.ObjectFileRef.from_data(part))
    engine.finalize_object()
    _engines.append(engine)
    function = _Entry(engine.get_function_address(SYMBOL))

    def call(words: list[int]) -> int:
        block = (ctypes.c_int64 * len(words))(*words)
        if raised := function(block):
            kind, arguments, _ = pickle.loads(ctypes.string_at(raised[0].pickled, raised[0].size_bytes))
            raise kind(*arguments or ())
        return block[0]

    return call

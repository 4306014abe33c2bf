"""Links, optimises and emits one part of an entry. As a script it serves parts from its standard input.

It imports only llvmlite, so that such a process is quick to start and small.
"""

import contextlib
import pickle
import sys
from typing import Any, TypedDict

import llvmlite.binding as llvm


class Part(TypedDict):
    modules: list[str]  # LLVM's text
    exported: list[str]
    target: dict[str, Any]  # the options of LLVM's target machine


def build(part: Part) -> bytes:
    """An object file that needs nothing beyond the C library and the other parts."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(**part["target"])
    context = llvm.create_context()
    module = llvm.parse_assembly(part["modules"][0], context)
    for text in part["modules"][1:]:
        module.link_in(llvm.parse_assembly(text, context))
    module.verify()
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in part["exported"]:
            value.linkage = "internal"
            if value.is_function:
                value.add_function_attribute("alwaysinline")
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    missing = [callee.name for callee in module.functions if callee.is_declaration]
    if missing := [name for name in missing if name.lstrip("_").startswith(("numba", "NRT", "Py", "ZN"))]:
        raise TypeError(f"a kernel needs numba's runtime, for {missing}")
    return machine.emit_object(module)


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(build(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.flush()

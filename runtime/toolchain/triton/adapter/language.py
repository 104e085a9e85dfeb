"""What Triton's compiler, driver and interpreter have in common."""

import threading

from fuser.runtime.program.code import Code

# Hold this while running `triton.language`, which the interpreter patches for the whole process. The compiler needs it
# only for its front end, which is Python and would not run in parallel anyway. It also keeps two threads from being in
# `ast.parse` at once, which is not safe in Python 3.11.
language_lock = threading.RLock()


def signature_of(code: Code) -> dict[str, str]:
    return {parameter.name: parameter.type for parameter in code.parameters}

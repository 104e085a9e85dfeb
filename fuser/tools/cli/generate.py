"""`fuserc generate`."""

from __future__ import annotations

import io
import re
import sys
from argparse import Namespace

from fuser.frontend.loading import load
from fuser.runtime.errors import UsageError
from fuser.runtime.generating.instance import GeneratingInstance

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline


def run(arguments: Namespace) -> None:
    program = load(arguments.file, arguments.target, arguments.device, arguments.weights)
    if not isinstance(program, GeneratingInstance):
        raise UsageError(
            f"{arguments.file}: it is not a language model's file; make one with `fuserc compile --from-hub`"
        )
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if not text:
        raise UsageError("the prompt is empty")
    is_a_chat = arguments.system is not None or (program.chat_template is not None and not arguments.raw)
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    prompt = [*system, {"role": "user", "content": text}] if is_a_chat else text
    names = "max_new_tokens", "temperature", "top_k", "top_p", "seed"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for piece in program.stream(prompt, **{name: getattr(arguments, name) for name in names}):
        # A terminal would obey an escape sequence that the model wrote.
        print(_CONTROL.sub("\ufffd", piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()

"""Parse the command line, and turn errors into exit statuses. It imports no PyTorch, so `--help` is fast."""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fuser.options import CHOICES, GPUS, choice_named, export_targets, target_named
from fuser.runtime.errors import CompilerError, FuserError, UnsupportedError, UsageError, naming_missing_packages
from fuser.tools.cli.dynamic import parse_dynamic

_STATUSES = {UsageError: 2, UnsupportedError: 3, CompilerError: 4}
_ENDINGS = """\
exit status:
  0  done                                     3  this machine or version cannot do it
  1  the model's own code raised an error     4  a bug in fuser
  2  a wrong argument, file or input          130, 143  interrupted, terminated
"""
_EXAMPLES = {
    "compile": """\
  fuserc compile model.pt2 -o model.fuser --target sm_90 --target cpu
  fuserc compile graph.txt -o graph.fuser
  fuserc compile my_models.py:build --dynamic 'input_ids:0=1..64,1=1..2048' -o model.fuser
  fuserc compile my_models.py:build --standalone
  fuserc compile --from-hub HuggingFaceTB/SmolLM2-135M-Instruct --weight-bits 8 -o smol.fuser
""",
    "generate": '  fuserc generate smol.fuser "Why is the sky blue?"\n',
    "inspect": "  fuserc inspect model.fuser --json\n  fuserc inspect model.fuser --source fn_add_mean --target cpu\n",
    "run": "  fuserc run model.fuser --inputs in.safetensors -o out.safetensors\n",
    "bench": "  fuserc bench model.fuser\n",
    "library": "  fuserc library model.fuser -o model && make -C model && model/example\n",
    "explain": "  fuserc explain my_models.py:build --target sm_90 --html report.html\n",
    "doctor": "  fuserc doctor\n",
    "cache": "  fuserc cache\n  fuserc cache prune --megabytes 500\n",
}


class _CommandParser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def _typed(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Keep a `UsageError`'s message, which argparse would replace with its own."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(error) from None

    return checked


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < float(text) < 1e9:
        raise argparse.ArgumentTypeError(f"expected a whole number, at least 1, but found {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _CommandParser(
        prog="fuserc",
        description="Build a model into a file that runs with no compiler, explain what fuses, or check the machine.",
        epilog=f"examples:\n{''.join(_EXAMPLES.values())}\n{_ENDINGS}",
    )
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")

    def verb(name: str, summary: str) -> Callable[..., Any]:
        epilog = f"examples:\n{_EXAMPLES[name]}\n{_ENDINGS}"
        command = verbs.add_parser(name, help=summary, description=summary, epilog=epilog)
        add = command.add_argument
        if name in ("generate", "inspect", "run", "bench", "library"):
            add("file", help="a file that `fuserc compile` or `program.save` wrote")
        source = "a .pt2 file, graph text, or FILE.py:FUNCTION, which returns (model, args[, kwargs])"
        if name == "explain":
            add("source", help=source)
        if name == "compile":
            add_either = command.add_mutually_exclusive_group(required=True).add_argument
            add_either("source", nargs="?", help=source)
            add_either("--from-hub", metavar="NAME", help="a language model on Hugging Face's hub, or its folder")
        if name == "generate":
            add("prompt", help="the text, or - to read it from standard input")
            add_either = command.add_mutually_exclusive_group().add_argument
            add_either("--raw", action="store_true", help="continue the text as it is, with no chat template")
            add_either("--system", metavar="TEXT", help="the conversation's system message")
        if name in ("compile", "explain"):
            products = f"whose kernels multiply matrices: {', '.join(CHOICES['products'])} (default: auto)"
            add("--products", type=_typed(functools.partial(choice_named, "products")), help=products)
        if name in ("compile", "explain", "run", "bench"):
            add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="defines custom ops")
        if name in ("generate", "run", "bench", "library"):
            add("--weights", metavar="FILE", help="a safetensors file whose tensors replace those of the same names")
        return add

    add = verb("compile", "build every kernel variant for each target; no GPU is needed")
    add("-o", "--output", metavar="FILE", help="default: the source's name with .fuser, in this folder")
    targets = f"{', '.join(GPUS)} or cpu; can be repeated (default: cpu, and this machine's GPU)"
    add("-t", "--target", action="extend", type=_typed(export_targets), help=targets)
    ranges = "the least and greatest size of an argument's dimensions; can be repeated"
    add("--dynamic", action="extend", default=[], type=_typed(parse_dynamic), metavar="NAME:DIM=A..B,...", help=ranges)
    add("-j", "--jobs", type=_count, metavar="N", help="how many kernels compile at once (default: the processors)")
    add("--no-weights", action="store_true", help="leave the state dict out, to be given when loading")
    add("--standalone", action="store_true", help="generate every op, so that it runs with no PyTorch, or refuse")
    add("--weight-bits", type=int, choices=(4, 8), help="quantise the linear layers and embeddings (default: do not)")
    add("--max-length", type=_count, metavar="N", help="with --from-hub: of a prompt and its reply (default: 2048)")
    add("--max-batch", type=_count, metavar="N", help="with --from-hub: how many sequences at once (default: 1)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="with --from-hub: the model's (default: float32)")

    add = verb("generate", "print a language model's reply to a prompt, as it comes")
    add("-n", "--max-new-tokens", type=_count, metavar="N", help="default: until the model stops, or its cache is full")
    add("--temperature", type=float, metavar="T", help="sample, with the logits divided by this (default: be greedy)")
    add("--top-k", type=int, metavar="K", help="sample from this many of the likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that have this probability")
    add("--seed", type=int, metavar="N", help="so that sampling can be repeated")
    add("-t", "--target", type=_typed(target_named), help="default: the best that runs here")
    add("--device", help="such as cuda:1")

    add = verb("inspect", "check a file, and show what it holds; none of its code is run")
    add("--json", action="store_true", help="print it as JSON")
    add("--source", metavar="KERNEL", help="print the source of the kernels whose names begin so")
    add("-t", "--target", type=_typed(target_named), help="show only this target")

    for name, summary in [("run", "call the program once"), ("bench", "time loading the program and calling it")]:
        add = verb(name, summary)
        inputs = "a safetensors file with a tensor for each input, named as `fuserc inspect` shows"
        add(
            "-i",
            "--inputs",
            metavar="FILE",
            help=f"{inputs} (default: like the example)" if name == "bench" else inputs,
        )
        if name == "run":
            add("-o", "--output", metavar="FILE", help="a safetensors file for the results")
        else:
            add("--repeats", type=_count, default=20, metavar="N", help="how many calls are timed (default: 20)")
        add("--entry", metavar="NAME", help="the entry point, if there are several")
        add("-t", "--target", type=_typed(target_named), help="default: the best that runs here")
        add("--device", help="such as cuda:1")

    add = verb("library", "write a standalone file's shared library, C header and weights, with an example")
    add("-o", "--output", required=True, metavar="DIR", help="the folder to write them in; it is made if need be")
    add("-t", "--target", type=_typed(target_named), help="default: cpu, or else the file's only target")

    add = verb("explain", "show what fuses, what does not, and why; no GPU is needed")
    add("-t", "--target", type=_typed(target_named), help="such as sm_90 (default: where the example's tensors are)")
    add("--html", metavar="FILE", help="also save the whole report, with the graph and each kernel's source")
    add("--backward", action="store_true", help="compile for training, and show the backward graphs too")
    add("--static", action="store_true", help="compile for the example's sizes alone")
    add("--entry", metavar="NAME", help="the entry point, if there are several (default: the first)")

    verb("doctor", "check the versions, the compiler, the GPU and a test kernel, and say what to do about a failure")

    add = verb("cache", "show the cache of kernels and programs, or make it smaller")
    add("action", nargs="?", default="show", type=str.lower, choices=["show", "prune", "clear"], help="default: show")
    add("--megabytes", type=_count, metavar="N", help="what `prune` keeps, of the latest used (default: the limit)")
    return parser


def main(words: Sequence[str] | None = None) -> int:
    """The process's entry point."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that no partial file stays
    warnings.formatwarning = lambda message, *where, **line: f"fuserc: warning: {message}\n"
    try:
        status = execute(words)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print("fuserc: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return status


def execute(words: Sequence[str] | None) -> int:
    arguments = _parser().parse_args(words)
    try:
        with naming_missing_packages(f"`fuserc {arguments.verb}`"):
            verb = importlib.import_module(f"fuser.tools.cli.{arguments.verb}")
        verb.run(arguments)
    except FuserError as error:
        print(f"fuserc: error: {error}", file=sys.stderr)
        return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 1)
    except Exception as error:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        is_ours = innermost.f_globals.get("__name__", "").startswith("fuser.")
        if not is_ours or isinstance(error, BrokenPipeError):
            raise
        traceback.print_exc()
        return _STATUSES[CompilerError]
    return 0

"""The `fxembed` command. Each subcommand is a module, which is imported when it is run."""

import argparse
import contextlib
import importlib
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

_FACTORY = (
    "package.module:factory or file.py:factory. It takes no arguments, and returns the model and the tuple "
    "of its example arguments"
)
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Result(NamedTuple):
    text: str
    data: dict[str, Any]  # for --json
    status: int = 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    options = (parser := _parser()).parse_args(argv)
    files = [os.path.realpath(path) for key in ("html", "plan", "save") if (path := vars(options).get(key))]
    if len(set(files)) < len(files):
        parser.error(f"--html would write over the plan in {options.html!r}")
    if options.verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("fxembed").setLevel(logging.DEBUG)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints must not spoil the JSON
            result = importlib.import_module(f".{options.command}", __name__).run(options)
    except Exception as error:
        if options.verbose:
            raise
        print(f"fxembed {options.command}: {_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    text = json.dumps(result.data, indent=2) if options.json else result.text
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(BrokenPipeError):
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    return result.status


def _one_line(error: Exception) -> str:
    from ..utils.source import source_of_error

    text = "".join(c for c in " ".join(str(error).split()) if c.isprintable())
    if (source := source_of_error(error)) is None:
        return text or repr(error)
    return f"{type(error).__name__} at {source.file}:{source.line}: {text} (-v shows the traceback)"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fxembed", description="See, plan and time what fxembed does with a model.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def command(name: str, about: str, factory: bool = True) -> Any:
        sub = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        if factory:
            sub.add_argument("factory", type=_factory, help=_FACTORY)
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.add_argument("-v", "--verbose", action="store_true", help="show the log, and errors in full")
        return sub.add_argument

    page = {"type": _output, "metavar": "FILE", "help": "also write a page, with the graphs drawn"}
    add = command("explain", "show what is rewritten, what is left alone, and why")
    add("--html", **page)
    add("--diff", action="store_true", help="also print what each pass changes")
    add("--world-size", type=_count, metavar="N", help="show the graph and the plan for N ranks")
    add("--plan", type=_input, metavar="FILE", help="the same, for a saved plan")

    add = command("plan", "choose where each table lives")
    add("--html", **page)
    add("--world-size", type=_count, default=8, metavar="N", help="the number of ranks (default: 8)")
    add("--memory", type=_bytes, help="each rank's memory for tables, as in 16GB (default: this machine's)")
    add("--optimizer", default="Adam", metavar="NAME", help="the tables' optimizer (default: Adam)")
    add("--device", choices=("cpu", "cuda"), help="where the model will train")
    add(
        "--shard", type=_pair, action="append", default=[], metavar="PATH=KIND", help="as in 'user*=row_wise'"
    )
    add("--save", type=_output, metavar="FILE", help="write the plan, for `fxembed.Plan.load`")

    add = command("bench", "time the model's training step with and without the transform")
    add("--steps", type=_count, default=20, metavar="N", help="how many to time of each (default: 20)")
    add("--optimizer", default="Adagrad", metavar="NAME", help="of torch or fxembed.optim (default: Adagrad)")
    add("--kernel", default="auto", metavar="NAME", help="as for transform")
    add("--compile", action="store_true", help="as for transform")
    add("--threads", type=_count, metavar="N", help="torch's CPU threads")

    command("doctor", "list versions, and which back ends work or why not", factory=False)
    return parser


def _factory(text: str) -> tuple[str, str]:
    where, _, name = text.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not package.module:factory or file.py:factory")
    return _input(where) if where.endswith(".py") else where, name


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _bytes(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) ?([kmgt]i?|)b?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 16GB, 16GiB or 5e9")
    return float(found[1]) * _UNITS[found[2]]


def _pair(text: str) -> tuple[str, str]:
    path, equals, kind = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATH=KIND")
    return path, kind


def _input(text: str) -> str:
    if os.path.isdir(path := os.path.expanduser(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is a folder, not a file")
    if not os.path.exists(path):
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return path


def _output(text: str) -> str:
    path = os.path.expanduser(text)
    if not path.strip() or os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path

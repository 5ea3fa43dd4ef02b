"""The command line. Each command imports what it needs only when it runs, so that `--help` is quick."""

import os
import re
import sys
from typing import Any

from .._text import safe
from .._version import __version__
from .bench import Bench
from .compare import Compare
from .eval import Eval
from .explain import Explain
from .export import Export
from .parsing import parse
from .predict import Predict
from .train import Train

_COMMANDS: dict[str, Any] = {c.__name__.lower(): c for c in (Compare, Train, Eval, Predict, Explain, Export, Bench)}


def main(arguments: list[str] | None = None) -> int:
    """Run a command. A mistake gets one line and exit status 2, or a traceback with `EXCITE_DEBUG=1`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if arguments[:1] in ([], ["-h"], ["--help"], ["help"]):
            print(_overview())
        elif arguments[0] == "--version":
            print(__version__)
        else:
            command = parse(_COMMANDS, arguments)
            if command.gates:
                from ..layers.kinds import register_from

                register_from(command.gates)
            command.run()
    except KeyboardInterrupt:
        again = " The same command goes on from the last finished epoch." * (arguments[0] in ("train", "compare"))
        print(f"excite: interrupted.{again}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("EXCITE_DEBUG") or (message := _message(error)) is None:
            raise
        print("excite:", "\n  ".join(map(safe, message.split("\n  "))), file=sys.stderr)  # a list keeps its lines
        return 2
    return 0


def _message(error: Exception) -> str | None:
    """None for what is a fault of Excite's."""
    if isinstance(error, MemoryError) or re.search("can't allocate memory|out of memory|bad_alloc", str(error)):
        return "ran out of memory: try a smaller --batch-size, --image-size or --model"
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, ValueError | OSError) else None


def _overview() -> str:
    lines = [f"  {name:<9}{command.__doc__.splitlines()[0]}" for name, command in _COMMANDS.items()]
    intro = "Channel attention for convolutional networks.\n\nusage: excite COMMAND [options]\n"
    return "\n".join([intro, *lines, "\nexcite COMMAND --help lists a command's options."])

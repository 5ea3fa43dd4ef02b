"""The command line. Each command imports what it needs only when it runs, so that `--help` is quick."""

import os
import sys
from typing import Any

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
            parse(_COMMANDS, arguments).run()
    except KeyboardInterrupt:
        again = " The same command goes on from the last finished epoch." * (arguments[0] in ("train", "compare"))
        print(f"excite: interrupted.{again}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        if os.environ.get("EXCITE_DEBUG"):
            raise
        is_file = isinstance(error, OSError) and error.strerror and error.filename
        print(f"excite: {f'{error.filename}: {error.strerror}' if is_file else error}", file=sys.stderr)  # type: ignore[union-attr]
        return 2
    return 0


def _overview() -> str:
    lines = [f"  {name:<9}{command.__doc__.splitlines()[0]}" for name, command in _COMMANDS.items()]
    intro = "Channel attention for convolutional networks.\n\nusage: excite COMMAND [options]\n"
    return "\n".join([intro, *lines, "\nexcite COMMAND --help lists a command's options."])

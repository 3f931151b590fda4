"""The entry point: the list of commands, and how each kind of failure ends."""

import io
import os
import sys
from collections import UserDict
from importlib import import_module
from typing import Any, NoReturn

import click
from click.shell_completion import shell_complete

from meshd.base import tuning
from meshd.cli.help import GroupedCommands
from meshd.cli.options import COMPLETION_VARIABLE, fleet_options
from meshd.cli.terminal import ExitCode, say
from meshd_protocol.errors import ErrorCode, MeshdError

# The commands, by the module in `commands/` that defines them.
_COMMANDS = {
    "history": "jobs items usage",
    "jobs": "status logs explain wait results fetch forget",
    "machine": "serve pause resume devices",
    "members": "members cordon uncordon drain invite member",
    "meta": "completion schema",
    "people": "user login whoami",
    "plan": "plan",
    "services": "endpoints forward gateway dashboard",
    "setup": "init join install uninstall doctor",
    "shell": "shell",
    "steering": "cancel hold release update",
    "store": "backup restore bus",
    "submit": "run submit retry",
    "top": "top",
}
_HELP_GROUPS = {
    "Start work": "run submit retry shell plan",
    "Follow a job": "jobs status items wait logs results fetch explain",
    "Call a service": "endpoints forward gateway",
    "Steer a job": "hold release update cancel forget",
    "The fleet": "top dashboard usage members cordon uncordon drain invite member bus backup restore",
    "People": "login whoami user",
    "This machine": "pause resume devices serve init join install uninstall doctor",
    "Other": "completion schema",
}
_EXIT_CODES: dict[str, ExitCode] = {
    ErrorCode.UNAVAILABLE: ExitCode.OUT_OF_REACH,
    ErrorCode.RESULTS_LOST: ExitCode.JOB_FAILED,
    ErrorCode.INTERNAL: ExitCode.JOB_FAILED,
}


class _LazyCommands(UserDict[str, Any]):
    """Holds each command's module by name, and imports only the one that is asked for."""

    def __getitem__(self, name: str) -> Any:
        return getattr(import_module(f"meshd.cli.commands.{self.data[name]}"), name)


@click.group(
    cls=GroupedCommands,
    groups=_HELP_GROUPS,
    commands=_LazyCommands({name: module for module, names in _COMMANDS.items() for name in names.split()}),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="meshd", message="meshd %(version)s")
@fleet_options
def meshd() -> None:
    """Run jobs on the machines that your team already owns.

    \b
      meshd run -- gzip -k ::: *.log
      find . -name '*.png' | meshd run --each-line - -- sha256sum {}
      meshd shell --gpus 1
    """


def main() -> NoReturn:
    tuning.as_command()
    _prepare_streams()
    try:
        code = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = ExitCode.BAD_INPUT
    except click.ClickException as error:
        say(" ".join(error.format_message().splitlines()))
        code = ExitCode.BAD_INPUT
    except MeshdError as error:
        say(error.message)
        code = _EXIT_CODES.get(error.code, ExitCode.BAD_INPUT)
    except KeyboardInterrupt:
        code = ExitCode.INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        code = ExitCode.BROKEN_PIPE
    except OSError as error:
        _discard_output()
        say(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        code = ExitCode.JOB_FAILED
    sys.exit(code)


def _dispatch(arguments: list[str]) -> int:
    if instruction := os.environ.get(COMPLETION_VARIABLE):
        return shell_complete(meshd, {}, "meshd", COMPLETION_VARIABLE, instruction)
    # Not `meshd.main()`: it turns Ctrl-C and a broken pipe into exit code 1, which says that the job failed.
    try:
        with meshd.make_context("meshd", arguments) as context:
            return int(meshd.invoke(context) or ExitCode.OK)
    except click.exceptions.Exit as stop:
        return stop.exit_code


def _prepare_streams() -> None:
    """Replaces closed standard streams, and lets stdout print what its encoding lacks."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _discard_output() -> None:
    """Points stdout at /dev/null. Python flushes it once more as it exits, and would complain again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""Lays `--help` out in groups, and answers another tool's option with our spelling of it."""

from collections.abc import Mapping
from typing import Any

import click

# By our spelling, the options of GNU parallel, xargs and Slurm that mean the same.
_SPELLINGS = {
    "-j N": "--jobs --max-procs -P",
    "--attempts N": "--retries --requeue --no-requeue",
    "--max-failures N": "--halt --halt-on-error",
    "--each-line FILE": "--arg-file",
    "--each-line FILE for inputs, or --array RANGES": "-a",
    "--from-csv FILE": "--colsep --col-sep --csv --header -C",
    "--live": "--line-buffer --line-buffered --lb --ungroup -u --unbuffered",
    "--tag": "--tagstring --tag-string -l",
    "--dry-run": "--dryrun --test-only",
    "--members NAME,...": "--sshlogin --sshloginfile --slf -S --nodelist -w",
    "--send PATH": "--basefile --bf --transfer --transferfile --tf --trc --bcast",
    "--collect GLOB and --output DIR": "--return",
    "--cwd DIR": "--workdir --wd --chdir -D",
    "`meshd retry JOB`": "--resume --resume-failed --retry-failed",
    "`meshd results JOB --json`": "--joblog",
    "`meshd logs JOB`": "--error -e -o",
    "a progress bar, which a terminal gets unasked": "--bar --eta --progress",
    "{} for the input": "-I --replace",
    "--batch N, for a function": "--max-args -X -m --xargs",
    "--stdin, or --each-line -": "--pipe --pipepart --input",
    "--cpus N": "--cpus-per-task --cpus-per-gpu --mincpus -c",
    "--memory SIZE": "--mem --mem-per-cpu --mem-per-gpu --memfree",
    "--gpus N": "--gres --gpus-per-task --gpus-per-node -G",
    "--timeout T": "--time -t",
    "--name TEXT": "--job-name -J",
    "--after JOB": "--dependency -d",
    "--labels KEY=VALUE": "--partition --constraint -p",
    "--priority N": "--nice --qos",
    "--gang N": "--nodes -N --ntasks-per-node",
    "--count N": "--ntasks -n",
    "--export-env, or --env NAME": "--export --get-user-env",
    "--shell": "--wrap",
    "--user NAME": "--account -A",
    "`meshd shell`": "--pty --tty",
    "`meshd run`": "--wait -W",
    "`meshd hold JOB`": "--hold -H",
}
_OURS = {theirs: ours for ours, options in _SPELLINGS.items() for theirs in options.split()}


class GroupedOption(click.Option):
    def __init__(self, *args: Any, group: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


class JobCommand(click.Command):
    """A command that takes a job's options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if ours := _OURS.get(error.option_name):
                raise click.UsageError(f"there is no option {error.option_name}; meshd has {ours}") from None
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if row := each.get_help_record(ctx):
                groups.setdefault(each.group if isinstance(each, GroupedOption) else "General", []).append(
                    row
                )
        _write_sections(formatter, groups)


class GroupedCommands(click.Group):
    def __init__(self, *args: Any, groups: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._groups = groups

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        def row(name: str) -> tuple[str, str]:
            return name, self.commands[name].get_short_help_str(formatter.width - 16)

        _write_sections(
            formatter, {title: list(map(row, names.split())) for title, names in self._groups.items()}
        )


def _write_sections(formatter: click.HelpFormatter, sections: Mapping[str, list[tuple[str, str]]]) -> None:
    for title, rows in sections.items():
        with formatter.section(title):
            formatter.write_dl(rows)

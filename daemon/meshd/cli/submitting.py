"""`meshd run` and `meshd submit`."""

import signal
from typing import TYPE_CHECKING, Any

import click

from meshd.cli.exits import Exit
from meshd.cli.job_document import document_from
from meshd.cli.job_options import job_options
from meshd.cli.options import chosen_server, connect, fleet_options, json_option
from meshd.cli.progress import ProgressBar
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd.client.blocking import Client

# What follows the command's first word is the command's own.
_SETTINGS = {"allow_interspersed_args": False}


@click.command(context_settings=_SETTINGS)
@job_options
@click.option("--local", is_flag=True, help="Run on a private bus and member, on this machine alone.")
@click.option("--json", "as_json", is_flag=True, help="Print one result record a line.")
@fleet_options
def run(local: bool, as_json: bool, **options: Any) -> Exit:
    """Run a job and print its outputs in item order.

    In COMMAND, {} is the item's input and {index} its index. Ctrl-C cancels the job.
    """
    from meshd.cli.outputs import Outputs, ending
    from meshd.client.draft import Draft

    document = document_from(options)
    # A mistake is told before any fleet is started.
    Draft(document)
    _leave_cleanly_on(signal.SIGTERM, signal.SIGHUP)
    bar = ProgressBar()
    outputs = Outputs(bar, as_json=as_json)
    client, private = _fleet(bar, local=local)
    with client:
        job = client.submit(document, attached=True)
        try:
            for page in job.pages():
                outputs.print(page)
                if private and page.status.state == "waiting" and page.status.reason:
                    bar.say("giving up: no other member can join a private fleet")
                    return Exit.JOB_FAILED
        except KeyboardInterrupt:
            bar.say(f"interrupted; cancelling job {job.id}")
            raise
        finally:
            bar.hide()
    if page.status.state != "done":
        bar.say(ending(page.status))
    elif not page.status.total:
        bar.say(f"job {job.id} had no items")
    return Exit.OK if page.status.state == "done" and not outputs.truncated else Exit.JOB_FAILED


@click.command(context_settings=_SETTINGS)
@job_options
@json_option
@fleet_options
def submit(as_json: bool, **options: Any) -> None:
    """Submit a job and print its id.

    In COMMAND, {} is the item's input and {index} its index.
    """
    from meshd.client.draft import Draft
    from meshd_protocol.codec import to_json

    document = document_from(options)
    # A mistake is told even when the fleet is out of reach.
    Draft(document)
    with connect() as client:
        job = client.submit(document)
        print(to_json({"job": job.id, "reason": job.reason}) if as_json else job.id)


def _fleet(bar: ProgressBar, *, local: bool) -> tuple["Client", bool]:
    """The client, and whether its fleet is a private one."""
    from meshd.client.blocking import Client
    from meshd.client.discovery import NoFleetError

    if local and chosen_server():
        raise invalid("--local and --server cannot be combined")
    if not local:
        try:
            return connect(bar.say), False
        except NoFleetError:
            pass
    client = Client.local(notify=bar.say)
    bar.say(f"{'' if local else 'no fleet is configured; '}running on this machine alone, on a private bus")
    return client, True


def _leave_cleanly_on(*signals: signal.Signals) -> None:
    """These end `run` as Ctrl-C does, so that the job is cancelled and a private fleet is stopped."""

    def leave(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    for each in signals:
        # `nohup` asks for a signal to be ignored.
        if signal.getsignal(each) is not signal.SIG_IGN:
            signal.signal(each, leave)

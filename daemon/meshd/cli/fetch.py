"""`meshd fetch`, and the folder of `meshd run --output`."""

import click

from meshd.cli.options import connect, fleet_options, job_argument, json_option
from meshd.cli.progress import ProgressBar
from meshd.cli.terminal import say
from meshd_protocol.errors import invalid


@click.command()
@job_argument
@click.argument("folder", metavar="DIR", type=click.Path())
@click.option("--failed", is_flag=True, help="Those that the failed items left, in their last attempt.")
@click.option("--follow", is_flag=True, help="Keep fetching until the job ends.")
@click.option("--checkpoint", is_flag=True, help="The latest checkpoints, in place of collected files.")
@json_option
@fleet_options
def fetch(job: int, folder: str, failed: bool, follow: bool, checkpoint: bool, as_json: bool) -> None:
    """Write a job's collected files to DIR/INDEX/."""
    from meshd.cli.outputs import ending
    from meshd.client.fetching import Target
    from meshd.client.for_commands import pages, save
    from meshd_protocol.codec import to_json

    if checkpoint:
        if failed or follow:
            raise invalid("--checkpoint cannot be combined with --failed or --follow")
        _fetch_checkpoints(job, folder, as_json=as_json)
        return
    bar, count = ProgressBar(wanted=follow), 0
    with connect(bar.say) as client:
        handle, target = client.job(job), Target(folder, failed=failed)
        try:
            for page in pages(handle, failed=failed, follow=follow):
                count += save(handle, page, target)
                bar.show(page.status)
        finally:
            bar.hide()
    if as_json:
        print(to_json({"job": page.status.id, "state": page.status.state, "files": count}))
    elif count:
        bar.say(f"wrote {count:,} file{'s' * (count != 1)} to {folder}")
    else:
        bar.say(f"job {job} has no files{' of failed items' * failed}; --collect says which an item keeps")
    if page.status.state != "done":
        bar.say(ending(page.status) + ("" if page.status.state.final else "; --follow waits for the rest"))


def _fetch_checkpoints(job: int, folder: str, *, as_json: bool) -> None:
    from meshd_protocol.codec import to_json

    with connect() as client:
        count, status = client.job(job).fetch(folder, checkpoint=True), client.job(job).status()
    if as_json:
        print(to_json({"job": status.id, "state": status.state, "files": count}))
    elif count:
        say(f"wrote the latest checkpoints to {folder}")
    else:
        say(f"job {job} has no saved checkpoint; an item's is removed once it has succeeded")

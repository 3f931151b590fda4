"""The commands that give an address: a service's own, a forwarded port, the gateway and the dashboard."""

import contextlib
import os
import secrets
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from meshd.base import tuning
from meshd.cli import options
from meshd.cli.render.progress import ProgressBar
from meshd.cli.serving import listening, serve_until_stopped
from meshd.cli.terminal import ExitCode, print_json, printable, say
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.hosts import LOOPBACK

if TYPE_CHECKING:
    from meshd.client.async_client import AsyncClient
    from meshd.client.blocking import Job

_DASHBOARD_PORT = 8650
_GATEWAY_PORT = 8484
_KEY_VARIABLE = "MESHD_GATEWAY_KEY"
_BAR_SECONDS = 0.5


@click.command()
@options.job_argument
@click.option("--wait", is_flag=True, help="Wait until its replicas are ready. An idle service is started.")
@click.option(
    "--timeout", type=options.duration, metavar="T", help="Give up waiting after this long, with 124."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON. For a model, each URL comes with its key.")
@options.fleet_options
def endpoints(job: int | str, wait: bool, timeout: float | None, as_json: bool) -> ExitCode:
    """Print the URLs of a service's ready replicas."""
    if timeout is not None and not wait:
        raise invalid("--timeout goes with --wait")
    bar = ProgressBar(wanted=wait)
    with options.connect(bar.say) as client, bar:
        handle = client.job(job)
        try:
            with _showing(bar, handle):
                urls = handle.endpoints(wait=wait, timeout=timeout)
        except TimeoutError as error:
            bar.say(f"timed out: {error}")
            return ExitCode.TIMED_OUT
        now = handle.service()
    if as_json:
        print_json([{"url": url, "key": now.key, "model": now.model} for url in urls] if now.key else urls)
    else:
        for url in urls:
            print(printable(url))
    if urls:
        return ExitCode.OK
    because = f": {now.reason}" if now.reason else ""
    say(f"no replica is ready; job {job} is {now.state}{because}")
    return ExitCode.JOB_FAILED if now.state.final else ExitCode.OK


@contextlib.contextmanager
def _showing(bar: ProgressBar, job: "Job") -> Iterator[None]:
    """Shows the job's status meanwhile, which includes the download of its model."""
    done = threading.Event()

    def show() -> None:
        with contextlib.suppress(MeshdError):
            while not done.wait(_BAR_SECONDS):
                bar.show(job.status())

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_BAR_SECONDS)


@click.command()
@options.job_argument
@options.listen_option("Default: a free port on loopback.")
@options.fleet_options
def forward(job: int | str, listen: tuple[str, int] | None) -> ExitCode:
    """Open a local port that leads to a service, wherever its replica moves."""
    from meshd.web.forward import forward_port

    async def serve(client: "AsyncClient") -> None:
        handle = client.job(job if isinstance(job, int) else await client.find_job(job))
        if not (service := await handle.service()).state.final:
            with listening(*listen or (LOOPBACK, 0)) as (listener, url):
                await forward_port(client, service.job, listener, lambda: print(url, flush=True))
        ended = await handle.status()
        say(f"job {job} is {ended.state}" + (f": {ended.reason}" if ended.reason else ""))

    return ExitCode.OK if serve_until_stopped(serve) else ExitCode.JOB_FAILED


@click.command()
@options.listen_option(f"Default: {LOOPBACK}:{_GATEWAY_PORT}.")
@options.fleet_options
def gateway(listen: tuple[str, int] | None) -> None:
    """Serve every model that you may use at one OpenAI-compatible address.

    Callers need its key: MESHD_GATEWAY_KEY, or else one that it makes and prints.
    """
    tuning.as_web_server()
    from meshd.web.gateway import serve_gateway

    given = os.environ.get(_KEY_VARIABLE, "").strip()
    key = given or f"sk-{secrets.token_hex(20)}"

    async def serve(client: "AsyncClient") -> None:
        with listening(*listen or (LOOPBACK, _GATEWAY_PORT)) as (listener, url):
            lines = f"{url}/v1" if given else f"{url}/v1\n{_KEY_VARIABLE}={key}"
            await serve_gateway(client, listener, key, lambda: print(lines, flush=True))

    serve_until_stopped(serve)


@click.command()
@options.listen_option(f"Default: {LOOPBACK}:{_DASHBOARD_PORT}, or a free port if that is taken.")
@options.fleet_options
def dashboard(listen: tuple[str, int] | None) -> None:
    """Show the fleet in a browser, as you may see it.

    It prints its URL, with a token: MESHD_DASHBOARD_TOKEN, or else one that it makes.
    """
    from urllib.parse import quote

    from meshd.base.network import bind_error
    from meshd.client.connection import Patience

    tuning.as_web_server()
    from meshd.web.dashboard.server import serve_dashboard

    token = os.environ.get("MESHD_DASHBOARD_TOKEN", "").strip() or secrets.token_hex(24)
    host, port = listen or (LOOPBACK, 0 if bind_error(LOOPBACK, _DASHBOARD_PORT) else _DASHBOARD_PORT)

    async def serve(client: "AsyncClient") -> None:
        with listening(host, port) as (listener, url):
            line = f"{url}/?token={quote(token, safe='')}"
            await serve_dashboard(client, listener, host, token, lambda: print(line, flush=True))

    # The page says when the fleet is out of reach, and why a job waits.
    serve_until_stopped(serve, patience=Patience(request=1, following=1), notify=lambda _: None)

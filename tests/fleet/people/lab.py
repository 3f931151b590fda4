"""A fleet with people in it, on the embedded bus or on the files of `meshd init`."""

import asyncio
import json
import os
import sys
import sysconfig
import time
from pathlib import Path

import meshd
import meshd_protocol
from meshd import Client
from meshd.bus.link import BusError, Link
from meshd.client.discovery import Address
from meshd.client.tokens import address_in
from meshd.config.bus import loopback_bus
from tests.fleet.harness import PATIENCE, Daemon, Sandbox, wait_until


class Caller:
    """One login, used as any NATS client would use it, and through the command."""

    def __init__(self, sandbox, name, address, env):
        self.name, self.address, self.env, self._sandbox = name, address, env, sandbox

    def cli(self, *args, **options):
        return self._sandbox.cli(*args, env=self.env | options.pop("env", {}), **options)

    def client(self):
        return Client(self.address)

    def send(self, subject, body, headers=None):
        async def once():
            await (link := Link(self.address.bus)).open()
            try:
                return json.loads(
                    await link.request(subject, json.dumps(body).encode(), timeout=10, headers=headers)
                )
            finally:
                await link.close()

        return asyncio.run(once())

    def ask(self, verb, **body):
        """Asks until a leader answers, and returns its answer or its error."""
        give_up, refusals = time.monotonic() + PATIENCE, 0
        while True:
            try:
                answer = self.send(f"meshd.api.{verb}", body)
                if answer.get("error", {}).get("code") != "unavailable":
                    return answer
            except BusError as error:
                # A server that reloads its logins also refuses whoever is just connecting.
                refusals += "Authorization" in error.message
                if refusals > 2 or time.monotonic() > give_up:
                    raise
            assert time.monotonic() < give_up, answer
            time.sleep(0.1)

    def api(self, verb, **body):
        answer = self.ask(verb, **body)
        assert "error" not in answer, answer
        return answer

    def refusal(self, verb, **body):
        return self.ask(verb, **body).get("error", {}).get("code")

    def run(self, **document):
        job = self.api("submit", **document)["job"]
        wait_until(
            lambda: self.api("wait", job=job, timeout=1)["state"] not in ("waiting", "running"), "its end"
        )
        return job


class Lab:
    """`daemons` has the daemons' own login, which may do everything."""

    def __init__(self, sandbox, daemon, bus):
        self.sandbox, self.daemon = sandbox, daemon
        env = {"NATS_URL": ",".join(bus.servers), "NATS_USER": bus.user, "NATS_CA": bus.ca}
        env["NATS_PASSWORD"] = bus.password.get_secret_value()
        self.daemons = Caller(sandbox, None, Address(bus=bus), env)

    @staticmethod
    def daemon_for(sandbox: Sandbox, **config):
        daemon = Daemon(sandbox, "one", {"cpus": 2, "owner": {"policy": "off"}} | config)
        daemon.env = {"RUNTIME_DIRECTORY": sandbox.folder}
        return daemon

    @classmethod
    def embedded(cls, sandbox: Sandbox, python=sys.executable, **config):
        daemon = cls.daemon_for(sandbox, **config)
        if python != sys.executable:
            sources = (str(Path(each.__file__).parents[1]) for each in (meshd, meshd_protocol))
            daemon.env["PYTHONPATH"] = os.pathsep.join((*sources, sysconfig.get_path("purelib")))
            daemon.argv = python, *daemon.argv[1:]
        daemon.start()
        served = Path(sandbox.env["XDG_STATE_HOME"], "meshd/served-bus.json")
        wait_until(served.exists, "the bus to start")
        login = json.loads(served.read_text())
        lab = cls(sandbox, daemon, loopback_bus(login["port"], login["password"]))
        wait_until(lambda: any(each["cpus"] for each in lab.daemons.api("members")["members"]), "the member")
        return lab

    def add(self, name, *, admin=False):
        with Client(self.daemons.address, notify=lambda _: None) as client:
            return self.caller(name, client.add_user(name, admin=admin))

    def caller(self, name, token):
        address = address_in(token)
        env = self.daemons.env | {"NATS_USER": name, "NATS_PASSWORD": address.bus.password.get_secret_value()}
        return Caller(self.sandbox, name, address, env)

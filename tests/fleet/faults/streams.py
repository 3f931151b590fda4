"""Reads and writes a fleet's streams directly, in a form that does not depend on the server's version."""

import asyncio
import base64
import json
import zlib

import nats

from meshd_protocol import codec
from meshd_protocol.models import M
from tests.fleet.harness import Fleet, Json, wait_until

JOURNAL = "meshd.store.journal"


def next_message(fleet: Fleet, subject: str, model: type[M]) -> M:
    with fleet.connect() as connection:
        connection.subscribe(subject)
        return codec.decode(model, connection.receive()[1])


def jetstream(fleet: Fleet, call: str, body: object = b"") -> Json:
    with fleet.connect() as connection:
        return connection.request(f"$JS.API.{call}", body)


def stream_of(fleet: Fleet, subject: str) -> Json:
    """The `config`, `state` and `cluster` of the stream that stores this subject."""
    (name,) = jetstream(fleet, "STREAM.NAMES", {"subject": subject})["streams"]
    return jetstream(fleet, f"STREAM.INFO.{name}")


def stored_messages(fleet: Fleet, subject: str) -> int:
    return stream_of(fleet, subject)["state"]["messages"]


def force_snapshot(fleet: Fleet, member: str) -> None:
    """Journals changes that change nothing, until the leader compacts the journal."""
    first = stream_of(fleet, JOURNAL)["state"]["first_seq"]

    def compacted() -> bool:
        with fleet.connect() as connection:
            for _ in range(50):
                connection.request("meshd.api.uncordon", {"member": member})
        return stream_of(fleet, JOURNAL)["state"]["first_seq"] > first

    wait_until(compacted, "the journal to be compacted")


def append(fleet: Fleet, subject: str, data: bytes, headers: dict[str, str]) -> None:
    async def send() -> None:
        async with await nats.connect(fleet.bus.url) as connection:
            await connection.jetstream().publish(subject, data, headers=headers)

    asyncio.run(send())


def dump(fleet: Fleet) -> list[Json]:
    streams = []
    for stream in jetstream(fleet, "STREAM.LIST")["streams"]:
        config, state = stream["config"], stream["state"]
        replies = [
            jetstream(fleet, f"STREAM.MSG.GET.{config['name']}", {"seq": seq})
            for seq in range(state["first_seq"], state["last_seq"] + 1)
        ]
        messages = [_readable(reply["message"]) for reply in replies if "message" in reply]
        streams.append({"config": config, "last_seq": state["last_seq"], "messages": messages})
    return streams


def load(fleet: Fleet, streams: list[Json]) -> None:
    """Puts each message back at its own sequence. A gap is filled, and the filling deleted."""

    async def send() -> None:
        async with await nats.connect(fleet.bus.url) as connection:
            store = connection.jetstream()
            for stream in streams:
                config, messages = stream["config"], {each["seq"]: each for each in stream["messages"]}
                made = await connection.request(
                    f"$JS.API.STREAM.CREATE.{config['name']}", json.dumps(config).encode(), timeout=30
                )
                assert "error" not in json.loads(made.data), made.data
                filler = config["subjects"][0].replace(">", "gap").replace("*", "gap")
                for seq in range(1, stream["last_seq"] + 1):
                    if message := messages.get(seq):
                        await store.publish(
                            message["subject"], data_of(message), headers=message["headers"] or None
                        )
                    else:
                        await store.publish(filler, b"gap")
                        await store.delete_msg(config["name"], seq)

    asyncio.run(send())


def data_of(message: Json) -> bytes:
    return zlib.decompress(base64.b64decode(message["data"]))


def _readable(message: Json) -> Json:
    lines = base64.b64decode(message.get("hdrs", "")).decode().splitlines()[1:]
    headers = dict(line.split(": ", 1) for line in lines if line)
    data = base64.b64encode(zlib.compress(base64.b64decode(message.get("data", "")))).decode()
    return {"seq": message["seq"], "subject": message["subject"], "headers": headers, "data": data}

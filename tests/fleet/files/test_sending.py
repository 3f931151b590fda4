import base64
import hashlib
import os
import sys
from pathlib import Path

import pytest

from meshd import MeshdError
from tests.fleet.files.objects import overwrite, stored
from tests.fleet.files.trees import contents, plant
from tests.fleet.harness import wait_until

MIB = 1 << 20


def sha(data):
    return hashlib.sha256(data).hexdigest()


def text(data):
    return base64.b64encode(data).decode()


def outputs(job):
    return [record.get("stdout", record.get("value")) for record in job.results()]


def test_a_csv_sweep_runs_a_sent_script_and_brings_its_files_back(lab, tmp_path):
    script = b'#!/bin/sh\nmkdir out; cat data/base > "out/$1.txt"; echo "$2" >> "out/$1.txt"; pwd\n'
    sweep = "name;rate\r\n\r\na b;0,10\r\n$(c);007".encode("utf-8-sig")
    plant(tmp_path, {"train.sh": script, "data/base": b"base ", "sweep.csv": sweep})
    options = "--from-csv sweep.csv --send train.sh --send data --collect out/*.txt --output live"
    ran = lab.cli("run", *options.split(), "--", "./train.sh", "{name}", "{rate}", cwd=tmp_path)
    expected = {"0/out/a b.txt": b"base 0,10\n", "1/out/$(c).txt": b"base 007\n"}
    assert contents(tmp_path / "live") == expected
    fetched = lab.cli("fetch", lab.only_job(), "later", "--json", cwd=tmp_path)
    assert (contents(tmp_path / "later"), fetched.json()["files"]) == (expected, 2)
    folders = list(map(Path, ran.text.split()))
    assert len(folders) == 2
    wait_until(lambda: not any(folder.exists() for folder in folders), "the scratch folders to go")


def test_thousands_of_files_arrive_with_their_names_and_modes(client, tmp_path):
    files = {f"many/{number:04}-{'x' * 100}": b"%d" % number for number in range(2500)}
    files |= {os.fsdecode(b"odd/caf\xe9 \n*"): b"", "odd/go": b"#!/bin/sh\n", "odd/empty/": None}
    plant(tmp_path, files | {"odd/link": "go"})
    paths = [*(name for name in files if name.startswith("many")), "odd"]
    job = client.submit(command=["odd/link"], send=paths, collect=["odd", "many/249*"])
    job.fetch("back")
    kept = {name: data for name, data in files.items() if name.startswith(("odd", "many/249"))}
    assert contents(tmp_path / "back/0") == kept | {"odd/link": b"#!/bin/sh\n"}
    assert os.access("back/0/odd/go", os.X_OK)


def test_a_function_and_a_script_import_what_was_sent(client, tmp_path):
    code = b"from pkg.data import K\ndef scale(x): return x * K\nif __name__ == '__main__': print(scale(2))\n"
    source = plant(tmp_path / "elsewhere", {"work.py": code, "pkg/__init__.py": b"", "pkg/data.py": b"K = 3"})
    send = [source / "work.py", source / "pkg"]
    assert list(client.map("work:scale", range(50), send=send)) == list(range(0, 150, 3))
    (source / "pkg/data.py").write_text("K = 5")
    assert outputs(client.submit(command=[sys.executable, "work.py"], send=send)) == ["10\n"]


def test_an_item_spoils_nothing_for_the_next(client, tmp_path):
    plant(tmp_path, {"data": b"as sent", "folder/file": b""})
    script = 'cat data; ls . folder | tr -d "\\n"; echo spoiled > data; touch left; eval "$0"'
    mischief = ["true", "chmod 0 folder", "rm -r folder", 'rm -r "$PWD"', "true"]
    job = client.submit(command=["sh", "-c", script, "{}"], inputs=mischief, send=["."], members=["one"])
    assert outputs(job) == ["as sent.:datafolderfolder:file"] * 5


def test_content_is_stored_once_and_an_edit_sends_only_what_changed(lab, client, tmp_path):
    large = os.urandom(MIB + 1)
    plant(tmp_path, {"project/weights": large, "project/note": b"first"})
    command = ["sh", "-c", "cat project/note; wc -c < project/weights"]
    assert outputs(client.submit(command=command, send=["project"])) == [f"first{len(large)}\n"]
    pieces = stored(lab, f"{sha(large)}.*")
    (tmp_path / "project/note").write_text("second")
    assert outputs(client.submit(command=command, send=["project"])) == [f"second{len(large)}\n"]
    assert stored(lab, f"{sha(large)}.*") == pieces
    assert set(pieces.values()) == {1}


def test_the_cache_is_used_checked_and_bounded(lab, client, tmp_path):
    cache = lab.daemons["one"].state_dir / "cache"

    def read(data):
        (tmp_path / "data").write_bytes(data)
        job = client.submit(command=["sha256sum", "data"], send=["data"], members=["one"])
        assert outputs(job) == [f"{sha(data)}  data\n"]

    read(first := os.urandom(100))
    (copy,) = cache.glob(f"{sha(first)}*")
    copy.chmod(0o600)
    copy.write_bytes(b"rotten")
    read(first)
    overwrite(lab, f"{sha(first)}.0", b"?" * 100)
    read(first)
    for size in (3 * MIB, 2 * MIB, 5 * MIB):
        read(os.urandom(size))
        assert sum(path.stat().st_size for path in cache.iterdir()) <= 4 * MIB
    (tmp_path / "data").write_bytes(first)
    status = client.submit(command=["true"], send=["data"], members=["one"]).wait()
    assert status.state == "failed"
    assert "does not match its SHA-256" in status.reason


@pytest.mark.parametrize(
    ("send", "cause"),
    [
        (["absent"], "'absent': No such file"),
        ("leaky", "should be a list"),
        (["leaky"], "'secret' is a link that leads outside"),
        (["../{here}/a/same", "../{here}/b/same"], "would both arrive as 'same'"),
        (["huge"], "'huge': it is 9 MiB, over the quota"),
    ],
)
def test_what_cannot_be_sent_is_named(lab, client, tmp_path, send, cause):
    plant(tmp_path, {"leaky/secret": "../a/same", "a/same": b"1", "b/same": b"2", "huge": bytes(9 * MIB)})
    paths = send if isinstance(send, str) else [path.format(here=tmp_path.name) for path in send]
    with pytest.raises(MeshdError, match=cause):
        client.submit(command=["true"], send=paths)
    assert not lab.api("jobs")["jobs"]


def test_any_client_can_send_with_json(lab):
    script, data = b"#!/bin/sh\ncat in/data\n", b"0123456789"
    assert lab.api("upload", data=text(script)) == {"sha256": sha(script), "offset": 22, "stored": True}
    whole = {"sha256": sha(data), "size": 10}
    send = [
        {"path": "go", "sha256": sha(script), "executable": True},
        {"path": "in/data", "sha256": sha(data)},
    ]
    assert lab.api("upload", **whole, data=text(data[:4]))["offset"] == 4
    assert lab.api("upload", **whole, offset=7, data=text(data[7:]))["offset"] == 4
    early = lab.ask("submit", {"command": ["./go"], "send": send})["error"]
    assert early["code"] == "unknown_upload"
    assert "'in/data'" in early["message"]
    assert lab.api("upload", **whole, offset=4, data=text(data[4:]))["stored"]
    assert lab.run(command=["./go"], send=send)[0]["stdout"] == "0123456789"


def test_content_that_does_not_give_its_hash_is_not_kept(lab):
    whole = {"sha256": sha(b"honest"), "size": 6}
    lab.api("upload", **whole, data=text(b"hon"))
    assert "SHA-256" in lab.ask("upload", whole | {"offset": 3, "data": text(b"EST")})["error"]["message"]
    assert not stored(lab, f"{whole['sha256']}.*")
    with lab.connect() as bus:
        document = {"command": ["true"], "send": [{"path": "file", "sha256": whole["sha256"]}]}
        status = lab.wait(bus.request("meshd.submit", document)["seq"])
    assert status["state"] == "rejected"
    assert "was not uploaded" in status["reason"]


def test_forgetting_a_job_spares_what_another_uses_or_is_about_to(lab):
    data = os.urandom(50)

    def run():
        job = lab.submit(
            command=["wc", "-c", "data"], send=[{"path": "data", "sha256": sha(data)}], collect=["*"]
        )
        assert lab.wait(job)["state"] == "done"
        return job

    def forget(job):
        """Returns once the purge is over: the job's own files are in it, and purges go in turn."""
        marker = lab.submit(command=["touch", "file"], collect=["file"])
        name = lab.records(marker)[0]["files"]["object"]
        lab.api("forget", job=job)
        lab.api("forget", job=marker)
        wait_until(lambda: not stored(lab, f"*.{name}.*"), "the purge")

    lab.api("upload", data=text(data))
    first, second = run(), run()
    forget(first)
    assert lab.api("upload", sha256=sha(data))["stored"]
    forget(second)
    forget(run())
    assert not stored(lab, f"{sha(data)}.*")

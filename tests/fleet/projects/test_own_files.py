"""Placeholders in `send` and in the folder that files come back to."""

import pytest

from meshd import MeshdError
from meshd_protocol import limits
from tests.fleet.files.trees import contents, plant

SAMPLES = {
    "samples.csv": b"sample,genome\ns 1,cat\n$(s2),dog\ns3,cat\n",
    **{f"data/{name}.fq": name.encode() for name in ("s 1", "$(s2)", "s3", "unused")},
    **{f"ref/{name}/index": name.encode() for name in ("cat", "dog")},
    "step.sh": b"#!/bin/sh\ncat data/* ref/*/index > joined\n",
}
RUN = "run", "--from-csv", "samples.csv", "--send", "data/{sample}.fq", "--send", "ref/{genome}"
JOINED = {"s 1/joined": b"s 1cat", "$(s2)/joined": b"$(s2)dog", "s3/joined": b"s3cat"}


@pytest.mark.parametrize("more", [(), ("--results", "none"), ("-j", "1", "--member", "a")])
def test_each_item_has_only_its_own_files_and_its_own_folder(meshd, tmp_path, more):
    plant(tmp_path, SAMPLES)
    meshd(*RUN, *more, "--output", "out/{sample}", "--", "./step.sh")
    assert contents(tmp_path / "out") == JOINED


def test_an_items_own_file_replaces_a_common_one_for_that_item_alone(client, tmp_path):
    plant(
        tmp_path,
        {"common/settings": b"usual", "0/settings": b"special", "1/other": b"", "2/settings": b"third"},
    )
    send = [tmp_path / "common/settings", str(tmp_path / "{}")]
    inputs = ["0/settings", "1/other", "2/settings", "1/other"]
    job = client.submit(command=["cat", "settings"], send=send, inputs=inputs, members=["a"], max_parallel=1)
    assert [(each["stdout"], "files" in each) for each in job.results()] == [
        (text, False) for text in ("special", "usual", "third", "usual")
    ]


@pytest.mark.parametrize("batch", [None, 2])
def test_a_function_reads_its_inputs_files(client, tmp_path, batch):
    def read(name):
        return list(map(read, name)) if isinstance(name, list) else open(name).read()

    plant(tmp_path, {f"in/{n}": b"%d" % (n * n) for n in range(5)})
    found = client.map(read, (f"in/{n}" for n in range(5)), send=["{}"], batch=batch)
    assert list(found) == [str(n * n) for n in range(5)]


def test_a_missing_file_or_too_many_submit_nothing(pair, client, meshd, tmp_path, monkeypatch):
    plant(tmp_path, SAMPLES).joinpath("data/s3.fq").unlink()
    assert "item 2: send: 'data/s3.fq': No such file" in meshd(*RUN, "--", "true", code=2).stderr
    assert "placeholders go with" in meshd("run", "--send", "data/{}", "--", "true", code=2).stderr
    with pytest.raises(MeshdError, match="at most 40,000 items"):
        client.submit(command=["true"], count=10**9, send=["data/{}"])
    monkeypatch.setattr(limits, "OWN_FILES", 1)
    with pytest.raises(MeshdError, match="over 1 files of their own"):
        client.submit(command=["true"], inputs=["cat", "dog"], send=["ref/{}"])
    assert pair.api("jobs")["jobs"] == []


def test_an_earlier_runs_folder_is_moved_aside_and_the_users_own_is_not(meshd, tmp_path):
    plant(tmp_path, SAMPLES | {"out/s3/notes": b"mine"})
    meshd(*RUN, "--output", "out/{sample}", "--", "./step.sh")
    meshd(
        *RUN,
        "--output",
        "out/{sample}",
        "--attempts",
        "1",
        "--shell",
        "test {index} != 0 && touch new",
        code=1,
    )
    assert contents(tmp_path / "out") == {
        "$(s2)/new": b"",
        "s3/new": b"",
        "s3/notes": b"mine",
        "s3/joined": b"s3cat",
    }
    assert contents(tmp_path / "out.earlier-1").keys() == {"s 1/joined", "$(s2)/joined"}


def test_items_may_share_a_folder_but_not_a_file_and_no_input_leads_out_of_it(meshd, tmp_path):
    meshd("run", "--scratch", "--output", "out", "--flat", "--", "touch", ":::", "x", "y")
    meshd("run", "--scratch", "--output", "by/{1}", "--", "touch", "{2}", ":::", "p", ":::", "x", "y")
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "by/p").keys() == {"x", "y"}
    same = meshd("run", "--scratch", "--output", "out", "--flat", "--count", "2", "--", "touch", "z", code=2)
    assert "both leave out/z" in same.stderr
    escape = meshd(
        "run", "--scratch", "--output", "out/{}", "--shell", "touch z # {}", ":::", "../up", code=2
    )
    assert "leads outside" in escape.stderr
    assert not (tmp_path / "up").exists()

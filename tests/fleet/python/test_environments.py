"""Which Python environment a job runs in. The members' package index is a folder."""

import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from meshd import Client
from tests.fleet.harness import Fleet

SHOW = "import sys, toy; print(toy.VERSION, sys.prefix)"


def toy_files(version):
    info = f"toy-{version}.dist-info"
    return {
        "toy.py": f"VERSION = {version!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: toy\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("index") / "toy").mkdir()
    for version in ("1.0", "2.0"):
        with zipfile.ZipFile(folder / f"toy-{version}-py3-none-any.whl", "w") as wheel:
            for name, text in toy_files(version).items():
                wheel.writestr(name, text)
    (folder / "index.html").write_text(
        "".join(f'<a href="{each.name}">{each.name}</a>' for each in folder.iterdir())
    )
    with Fleet(tmp_path_factory.mktemp("lab"), python={"index": folder.parent.as_uri()}) as fleet:
        fleet.env["HOME"] = str(tmp_path_factory.mktemp("home"))
        fleet.start("a", cpus=2)
        yield fleet


@pytest.fixture
def own(tmp_path):
    """A caller's environment, with toy 1.0 and an editable package."""
    venv.create(prefix := tmp_path / "own", symlinks=True)
    (source := tmp_path / "source/mine").mkdir(parents=True)
    (source / "__init__.py").write_text("WHERE = 'editable'\n")
    editable = {
        "mine.pth": str(source.parent),
        "mine-0.dist-info/METADATA": "Name: mine\nVersion: 0\n",
        "mine-0.dist-info/RECORD": "mine.pth,,\n",
        "mine-0.dist-info/direct_url.json": f'{{"url": "{source.parent.as_uri()}"}}',
    }
    for name, text in (toy_files("1.0") | editable).items():
        (path := next(prefix.glob("lib/*/site-packages")) / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
    return prefix


def run_without(lab, gate, own, script):
    """Submits from the environment, which is gone by the time that the job starts."""
    first = lab.submit(command=gate.command)
    job = lab.cli("submit", "--after", first, "--", "python", "-c", script, env={"VIRTUAL_ENV": own}).text
    shutil.rmtree(own)
    shutil.rmtree(own.with_name("source"))
    gate.open()
    return int(job)


def test_a_command_runs_in_the_very_environment_where_the_member_has_it(lab, own):
    assert lab.cli("run", "--", "python", "-c", SHOW, env={"VIRTUAL_ENV": own}).text == f"1.0 {own}\n"


def test_elsewhere_it_runs_in_a_copy_with_the_same_versions_and_the_editable_packages(lab, own, gate):
    job = run_without(lab, gate, own, f"import mine; print(mine.WHERE); {SHOW}")
    assert lab.wait(job)["state"] == "done"
    where, version, prefix = lab.records(job)[0]["stdout"].split()
    assert (where, version) == ("editable", "1.0")
    assert "meshd/environments" in prefix


def test_a_conda_environment_is_never_swapped_for_another(lab, own, gate):
    (own / "conda-meta").mkdir()
    status = lab.wait(run_without(lab, gate, own, SHOW))
    assert status["succeeded"] == 0
    assert "it is a conda environment; name its packages with --with" in status["reason"]


def test_options_files_and_headers_name_another(lab, own, tmp_path):
    (tmp_path / "pins.txt").write_bytes("# pinned\r\ntoy==2.0\r\n".encode("utf-16"))
    (tmp_path / "headed.py").write_text(f'# /// script\n# dependencies = ["toy==2.0"]\n# ///\n{SHOW}\n')
    ways = (
        ["--with", "toy==2.0", "--", "python", "-c", SHOW],
        ["--requirements", "pins.txt", "--", "python", "-c", SHOW],
        ["--", "python", "headed.py"],
    )
    printed = [lab.cli("run", *way, cwd=tmp_path, env={"VIRTUAL_ENV": own}).text.split() for way in ways]
    assert [version for version, _ in printed] == ["2.0"] * 3
    assert printed[0] == printed[1]


def test_a_function_runs_among_its_requirements_alone(lab):
    def look(_):
        from importlib.util import find_spec

        return __import__("toy").VERSION, find_spec("pydantic")

    with Client(lab.url) as client:
        assert list(client.map(look, [0], requirements=["toy<2"])) == [("1.0", None)]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"requirements": ["toy==9"]}, "no version of toy==9"),
        ({"requirements": [], "environment": {"version": "3.99"}}, "it has no Python 3.99"),
    ],
)
def test_an_environment_that_cannot_be_built_says_why(lab, fields, words):
    assert words in lab.wait(lab.submit(command=["python", "-V"], **fields))["reason"]


def test_the_members_own_python_is_there_for_the_asking(lab, own):
    subprocess.run([own / "bin/python", "-c", SHOW], check=True, capture_output=True)
    path = f"PATH={sys.prefix}/bin"
    command = "--no-environment", "--env", path, "--", "python", "-c", "import sys; print(sys.prefix)"
    assert lab.cli("run", *command, env={"VIRTUAL_ENV": own}).text == f"{sys.prefix}\n"

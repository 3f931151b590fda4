import pytest

from meshd.member.exec.launch import import_variables, resolve_paths


def test_only_what_names_the_members_own_files_becomes_absolute(tmp_path):
    for name in ("run.py", "tool", "{}"):
        (tmp_path / name).touch()
    (tmp_path / "build").mkdir()
    others = ["build", "absent.py", "{}", "", ".", "./", "--flag", "--out=", "/etc/passwd"]
    argv = resolve_paths(["tool", "run.py", "--with=run.py", "./build", *others], ["/nowhere", str(tmp_path)])
    assert argv == ["tool", f"{tmp_path}/run.py", f"--with={tmp_path}/run.py", f"{tmp_path}/./build", *others]


@pytest.mark.parametrize(
    ("command", "guarded"),
    [
        ("python -m mine", True),
        ("nice /opt/bin/python3.12 -X dev -uc pass", True),
        ("python script.py -c settings", False),
        ("sh -c true", False),
    ],
)
def test_python_imports_from_the_members_folder_where_it_would_from_the_jobs(command, guarded):
    wanted = {"PYTHONSAFEPATH": "1", "PYTHONPATH": "/home:/lib"} if guarded else {}
    assert import_variables(command.split(), ["/home", "/home"], {"PYTHONPATH": "/lib"}) == wanted

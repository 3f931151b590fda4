import subprocess

import pytest

from meshd_protocol.errors import MeshdError
from meshd_protocol.files import expand_braces
from meshd_protocol.job import parse_job


@pytest.mark.parametrize(
    "pattern",
    ["a.{x,y}", "{a,b}{,.c}", "{a,{b,c}d}", "{x}{a,{}}", "{8..11}", "{3..1}", "n{08..10}", "{a,b", "{a}"],
)
def test_braces_expand_as_in_bash(pattern):
    in_bash = subprocess.check_output(["bash", "-c", f"echo {pattern}"], text=True).split()
    assert set(expand_braces([pattern])) == set(in_bash)


@pytest.mark.parametrize("pattern", ["{a,b}" * 40, "{1..999999999}"])
def test_too_many_are_refused(pattern):
    with pytest.raises(MeshdError, match="limit of 1,000 globs"):
        parse_job({"command": ["true"], "collect": [pattern]})

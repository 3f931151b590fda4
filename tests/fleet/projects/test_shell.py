"""`meshd shell`, through a pseudo-terminal."""

import hashlib

import psutil
import pytest

from tests.fleet.harness import wait_until
from tests.fleet.projects.screen import Screen


def opened(fleet, *args, **options):
    screen = Screen(fleet, "shell", *args, **options)
    screen.expect("is a terminal on")
    screen.type("echo ready-$((1 + 1))\n")
    screen.expect("ready-2")
    return screen


def no_slots(fleet):
    return not any(each["slots"] for each in fleet.members().values())


def test_it_is_a_terminal_with_a_size_signals_and_an_exit_code(pair):
    screen = opened(pair, "--member", "b", "--cpus", "2", size=(30, 100))
    assert pair.members()["b"]["cpus_claimed"] == 2
    screen.type('echo "on $MESHD_MEMBER $(stty size) $TERM $(test -O $(tty) && echo own)."\n')
    screen.expect("on b 30 100 xterm own.")
    screen.type("""sh -c 'trap "stty size; exit" WINCH; echo waits-$?; while sleep 0.05; do :; done'\n""")
    screen.expect("waits-0")
    screen.resize(41, 133)
    screen.expect("41 133")
    for key, code in (("\x03", 130), ("\x1a", 148)):
        screen.type(f"sh -c 'echo sleeps-$((0 + {code})); exec sleep 600'\n")
        screen.expect(f"sleeps-{code}")
        screen.type(key + "echo code-$?\n")
        screen.expect(f"code-{code}")
    screen.type("kill -9 %1; nohup sleep 600 >/dev/null 2>&1 & disown -a; exit 7\n")
    assert (screen.wait(), screen.is_as_it_was) == (7, True)
    wait_until(lambda: no_slots(pair), "the slot")


def test_nothing_is_lost_of_much_output_or_a_long_paste(pair):
    screen = Screen(pair, "shell", "--", "sh", "-c", "stty -echo; echo go; sha256sum; seq 100000")
    screen.expect("go")
    pasted = "".join(f"line {n}\n" for n in range(10_000))
    screen.type(pasted + "\x04")
    assert screen.wait() == 0
    digest, _, *numbers = screen.text.partition("go\n")[2].split()
    assert (digest, numbers) == (
        hashlib.sha256(pasted.encode()).hexdigest(),
        [str(n + 1) for n in range(100_000)],
    )


def test_a_script_can_be_piped_in_and_a_missing_command_is_named(meshd):
    assert "got 42" in meshd("shell", stdin=b"echo got $((6 * 7))\n").text
    assert "cannot be started" in meshd("shell", "--", "absent-program", code=1).stderr


def test_a_pipes_end_reaches_a_shell_that_starts_late_or_after_another_reader(meshd):
    late = "read first; exec bash --norc"
    assert "got 42" in meshd("shell", "--", "sh", "-c", late, stdin=b"go\necho got $((6 * 7))").text
    assert "both ended" in meshd("shell", "--", "sh", "-c", "cat; cat; echo both ended").text


def test_a_closed_window_frees_the_slot(pair):
    screen = opened(pair)
    screen.hang_up()
    assert screen.wait() == 129
    wait_until(lambda: no_slots(pair), "the slot")


@pytest.mark.thorough
def test_it_outlasts_its_leader_and_ends_with_its_member_or_its_client(make_fleet):
    fleet = make_fleet(timings={"client_silence": 6})
    fleet.start("a", "b", "c", cpus=2)
    leader = fleet.leader()
    host, other = sorted(fleet.daemons.keys() - {leader.name})
    screen = opened(fleet, "--member", host)
    screen.type("kept=41\n")
    leader.kill()
    screen.type("kept=$((kept + 1)); echo is-$kept\n")
    screen.expect("is-42")

    opened(fleet, "--member", other).process.kill()
    wait_until(lambda: not fleet.members()[other]["slots"], "the killed client's slot")
    fleet.daemons[host].stop()
    assert (screen.wait(), screen.is_as_it_was) == (1, True)
    assert "its member was lost, or taken back" in screen.text


def test_it_says_why_it_ended_when_the_hang_up_comes_before_the_term(fleet):
    daemon, _ = fleet.start("a", "b")
    screen = opened(fleet, "--member", "a")
    [guard] = (each for each in daemon.descendants() if "meshd.guard" in each.cmdline())
    [shell] = (each for each in daemon.descendants() if each.terminal())
    guard.suspend()
    try:
        daemon.process.terminate()
        wait_until(lambda: not psutil.pid_exists(shell.pid), "the shell's end")
    finally:
        guard.resume()
    assert screen.wait() == 1
    assert "its member was lost, or taken back" in screen.text

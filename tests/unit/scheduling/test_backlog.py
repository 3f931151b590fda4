from meshd.scheduling.backlog import Backlog


def backlog_of(*jobs):
    backlog = Backlog()
    for job, priority, user in jobs:
        backlog.add((job, 0, job), priority, user, job % 2)
    return backlog


def test_higher_priority_goes_first_whatever_its_user_holds():
    backlog = backlog_of((1, 0, "ann"), (2, 5, "bob"), (3, -1, "cy"))
    backlog.charge("bob", 64_000, now=0)
    assert list(backlog.in_order(0)) == [2, 1, 3]


def test_a_users_jobs_go_oldest_first_even_after_one_returns():
    backlog = backlog_of((1, 0, "ann"), (2, 0, "ann"), (3, 0, "ann"), (2, 0, "ann"))
    backlog.discard(1)
    assert list(backlog.in_order(0)) == [2, 3]
    backlog.add((1, 0, 1), 0, "ann", 1)
    assert list(backlog.in_order(0)) == [1, 2, 3]


def test_recent_use_counts_against_a_user_and_then_fades():
    backlog = backlog_of((1, 0, "ann"), (2, 0, "bob"))
    backlog.charge("ann", 8000, now=0)
    backlog.charge("ann", -8000, now=7200)
    backlog.charge("bob", 1000, now=7200)
    assert list(backlog.in_order(3 * 3600)) == [2, 1]
    assert list(backlog.in_order(24 * 3600)) == [1, 2]

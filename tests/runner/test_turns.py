from madgpu.runner.submissions import Submission
from madgpu.runner.turns import to_start


def submission(number, role, priority=0):
    return Submission(number, role, 2, priority, 0, 0, 0, None)


def started(queued, running, max_jobs):
    return [each.id for each in to_start(queued, running, max_jobs)]


def test_each_role_starts_its_first_submission():
    queued = [submission(1, 10), submission(2, 10), submission(3, 20), submission(4, 20, 1)]
    assert started(queued, [], 8) == [4, 1]


def test_a_backlog_leaves_room_for_another_role_and_a_higher_priority():
    running = [submission(1, 10), submission(2, 10)]
    assert started([submission(3, 10), submission(4, 20)], running, 2) == [4]
    assert started([submission(3, 10), submission(4, 10, 1)], running, 2) == [4]
    assert started([submission(n, n) for n in range(3, 9)], running, 2) == [3, 4]

import pytest

from madgpu import MadgpuError


def test_any_training_can_be_followed_in_the_background(db, client, points_table, runner, capsys):
    name, tag = '"it\'s 100% \\ mine"', "'); DROP TABLE client_points; -- %s"
    given = {"epochs": 2, "replace": True, "background": True}
    number = client.fit(name, points_table, "Side", tag=tag, retries=1, **given)
    assert client.wait(number) == "done"
    printed = capsys.readouterr().err
    assert "epoch 2/2: loss" in printed and printed.count("note: features") == 1
    assert client.submission(number)["result"][0]["epochs"] == 2
    assert [row["tag"] for row in client.models() if "mine" in row["model"]] == [tag]
    search = client.tune(name, points_table, "Side", {"batch_size": [16, 32]}, **given)
    assert client.wait(search) == "done" and "trial 2/2" in capsys.readouterr().err
    assert client.wait(client.predict(name, points_table, "later", background=True)) == "done"
    assert db.value("SELECT count(*) FROM later") == 300
    assert number in [row["id"] for row in client.submissions()]
    assert client.usage()[-1]["state"] == "done"
    db.run(f"DROP TABLE later, {name}")


def test_waiting_ends_with_its_time_and_says_once_that_no_runner_is_alive(client, capsys):
    number = client.submit("SELECT 1", priority=-1)
    capsys.readouterr()
    assert client.wait(number, 1.2) == "queued"
    assert capsys.readouterr().err.count("no runner") == 1
    assert client.cancel(number) and client.wait(number) == "cancelled"


def test_what_cannot_outlive_the_connection_is_refused(client, points):
    with pytest.raises(MadgpuError, match=r"store the data with load\(\)"):
        client.autofit("never", points, "Side", background=True)
    with pytest.raises(MadgpuError, match="name an output table"):
        client.predict("never", "client_points", background=True)

import json

import pytest
from psycopg import sql

from madgpu.client.progress import Reporter

EPOCH_TEXT = "epoch 3/10: loss 0.1, accuracy 0.9 (0.2 s, about 5 s left)"
EPOCH = {
    "unit": "epoch",
    "done": 3,
    "total": 10,
    "detail": "loss 0.1, accuracy 0.9",
    "seconds": 0.21,
    "left": "5 s",
}
TRIAL_TEXT = "trial 5 complete (2/8 done): loss 0.3"
TRIAL = {"unit": "trial", "done": 2, "total": 8, "detail": "loss 0.3", "failed": False}
FAILED_TEXT = "trial 5 failed (2/8 done): diverged"
FAILED = {**TRIAL, "detail": "diverged", "failed": True}


@pytest.fixture
def shown(db, capsys):
    """What the user sees of one notice."""

    def shown(message, column, *, progress=True, final_epoch=None):
        column = column if isinstance(column, str) else json.dumps(column)
        block = sql.SQL("DO $$BEGIN RAISE NOTICE USING MESSAGE = {}, COLUMN = {}; END$$")
        reporter = Reporter(show_progress=progress)
        with reporter.listening(db.connection):
            reporter.final_epoch = final_epoch
            db.run(block.format(message, column))
        return capsys.readouterr().err

    return shown


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")


@pytest.mark.parametrize(
    ("text", "step"), [(EPOCH_TEXT, EPOCH), (TRIAL_TEXT, TRIAL), (FAILED_TEXT, FAILED)]
)
def test_outside_a_terminal_a_step_is_the_servers_line(shown, text, step):
    assert shown(text, step) == f"{text}\n"


def test_the_bar_owes_nothing_to_the_text(shown, terminal):
    bar = shown("other words", {**EPOCH, "added_later": 1})
    assert "3/10" in bar
    assert "loss 0.1, accuracy 0.9 (0.2 s, about 5 s left)" in bar
    assert "other words" not in bar


def test_a_failed_trial_is_noted_beside_the_bar(shown, terminal):
    bar = shown(FAILED_TEXT, FAILED)
    assert "━" in bar
    assert f"note: {FAILED_TEXT}" in bar


def test_without_progress_only_a_failed_trial_shows(shown):
    assert shown(EPOCH_TEXT, EPOCH, progress=False) == ""
    assert shown(TRIAL_TEXT, TRIAL, progress=False) == ""
    assert shown(FAILED_TEXT, FAILED, progress=False) == f"note: {FAILED_TEXT}\n"


def test_a_stage_counts_to_the_end_of_the_fit(shown):
    assert shown(EPOCH_TEXT, EPOCH, final_epoch=30) == (
        "epoch 3/30: loss 0.1, accuracy 0.9 (0.2 s)\n"
    )
    assert shown(EPOCH_TEXT, EPOCH, final_epoch=10) == f"{EPOCH_TEXT}\n"


@pytest.mark.parametrize(
    "column",
    ["", "price", "2024", [], {"unit": "epoch"}, {**EPOCH, "unit": "kg"}, {**EPOCH, "done": "3"}],
)
def test_any_other_notice_is_a_note(shown, column):
    assert shown(EPOCH_TEXT, column) == f"note: {EPOCH_TEXT}\n"


def test_a_note_is_printed_once_in_a_call_and_again_in_the_next(client, capsys):
    twice = "DO $$BEGIN RAISE NOTICE 'mind'; RAISE NOTICE 'mind'; END$$"
    with client.reporting():
        client.query(twice)
        client.query(twice)
    assert capsys.readouterr().err == "note: mind\n"
    client.query(twice)
    assert capsys.readouterr().err == "note: mind\n"

"""How autofit chooses the rows to validate on, and the notices that explain its choice."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace

from madgpu.common.columns import Column
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.features.row_structure import Groups
from madgpu.db.coordinator.training import holding_out
from madgpu.db.coordinator.training.holding_out import Splitter
from madgpu.model.architecture.ensemble import FOLDS
from madgpu.model.description import Json
from madgpu.model.training.row_statistics import RowStatistics
from madgpu.worker.workloads.keras.messages.datasets import Describe

_FEWEST_GROUPS = 20
_SHARE_BY_TIME, _MOST_FOR_STOPPING = 0.2, 0.15
_GROUPS_TO_HOLD_OUT, _MOST_OF_GROUPS = 50, 1 / 3
# If a group's labels agree more than this, a later row of a known group tests nothing.
_ONE_LABEL = 0.9
# A holdout by time or by group may take at most the first share of all rows, unless more was asked
# for. It must take at least the second share of what was asked for.
_MOST_HELD_OUT, _LEAST_OF_SHARE = 0.5, 0.2


def usual(time: Column | None, groups: Groups | None) -> str | Json:
    """Chooses whether to hold rows out by group, by time or at random.

    Groups are not held out if their column is a feature, because the model is then meant to tell
    known groups apart.
    """
    are_anonymous = groups and not groups.is_feature and groups.count >= _FEWEST_GROUPS
    if groups and are_anonymous and (not time or groups.agreement >= _ONE_LABEL):
        return {"group": groups.column.name}
    return {"time": time.name} if time else "random"


def share_for(by: str | Json, usual_share: float, groups: Groups | None) -> float:
    """Returns the share of rows to hold out, which may be larger by time or by group.

    A longer period is a fairer test, and so are more groups. A second pass then learns from the
    rows that were held out.
    """
    if isinstance(by, dict) and "time" in by:
        return _SHARE_BY_TIME
    if groups and by == {"group": groups.column.name}:
        return max(usual_share, min(_GROUPS_TO_HOLD_OUT / groups.count, _MOST_OF_GROUPS))
    return usual_share


async def _divides_well(splitter: Splitter, chosen: Json) -> bool:
    """Whether training and validation each get enough rows, and more than one class."""
    encoding = splitter.encoding
    labels = [each.name for each in encoding.labels if each.statistic == "counts"]
    request = Describe(labels, {"validation": chosen["rule"]})
    shards = (await splitter.group.ask(request, splitter.workers)).values()
    held_out = sum(each.held_out["validation"] for each in shards)
    share = held_out / (held_out + sum(each.rows for each in shards))
    training = RowStatistics([each.columns for each in shards if each.rows])
    lacking = holding_out.one_sided(encoding, training, holding_out.classes_held_out(shards))
    return _LEAST_OF_SHARE * splitter.share <= share <= max(_MOST_HELD_OUT, splitter.share) and all(
        len(label.classes) - len(missing) > 1 for label, _, missing in lacking
    )


async def if_sound(splitter: Splitter, by: str | Json) -> Json | None:
    """Returns the holdout that `usual` chose, or None if the rows cannot be divided that way."""
    chosen = await splitter.choose(by)
    if not isinstance(by, dict) or (chosen and await _divides_well(splitter, chosen)):
        return chosen
    ((kind, name),) = by.items()
    splitter.group.session.notice(
        f"dividing the rows by {quote(name)} would leave one side too few rows or classes, so the "
        f"figures may not hold for {'later rows' if kind == 'time' else 'new groups'}"
    )
    return None


async def with_second_pass(splitter: Splitter, chosen: Json) -> Json:
    """Adds a second pass over all rows to the holdout, if the model needs the held-out rows.

    It needs them if they are the latest rows, all the rows of some kinds, or a large share of a few
    groups. In the first two cases, rows chosen at random decide the best epoch, because the
    held-out rows are unlike most of those that the model will score.
    """
    by_time, unit = "until" in chosen, chosen["rule"].get("unit")
    if unit == "group":
        return {**chosen, "learnt": chosen["share"] > splitter.share}
    if unit == "copy":
        return chosen
    repeats = await splitter.repeats()
    if not (by_time or repeats.are_inevitable or unit == "features"):
        return chosen
    few = replace(splitter, share=min(splitter.share, _MOST_FOR_STOPPING))
    own_unit = repeats.unit(differ_elsewhere=True)
    stopping = await few.rule(own_unit, splitter.seed + 1, repeats.frequent)
    return {**chosen, "learnt": True, "stopping": stopping}


def with_folds(chosen: Json) -> Json:
    """Has the members choose the epoch on folds of the training rows.

    Those folds also give the figures, unless the holdout has other rows for that.
    """

    def folds(rule: Json) -> Json:
        # Folds are not divided by class, so they have no use for the rule's thresholds.
        return {"folds": {**rule, "label": None, "thresholds": []}}

    if "stopping" in chosen:
        return {**chosen, "stopping": folds(chosen["stopping"])}
    return {"share": chosen["share"], "by": chosen["by"], "rule": folds(chosen["rule"])}


def explain(holdout: Json, groups: Groups | None) -> Iterator[str]:
    by = holdout["by"]
    if by == "random":
        yield "validation is on rows chosen at random"
    elif "time" in by:
        yield (
            f"validation is on the latest rows by {quote(by['time'])}, so the figures describe a "
            "later period than training's"
        )
    else:
        yield (
            f"validation is on whole groups of {quote(by['group'])}, so the figures hold for new "
            "ones"
        )
    if holding_out.validates_on_folds(holdout):
        yield (
            f"each of the {FOLDS} members holds out a different part of the rows, and the figures "
            "are those of single members on their parts; the whole ensemble usually does better"
        )
    if groups and not (isinstance(by, dict) and "group" in by):
        name = groups.column.name
        option = json.dumps({"validation_by": {"group": name}}, ensure_ascii=False)
        yield (
            f"each value of {quote(name)} has {groups.rows / groups.count:,.1f} rows on average, "
            "and can be on both sides of validation, so the figures hold for known ones and may "
            f"flatter the model for new ones; to measure those, give the option {option}"
        )

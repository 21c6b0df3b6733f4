"""Every command, in the order of the help.

`--help` imports all of these modules, so each imports a heavy library only when it runs.
"""

from __future__ import annotations

from collections.abc import Mapping

from madgpu.cli.commands import (
    background,
    drains,
    inference,
    loading,
    model_files,
    own_code,
    reports,
    roles,
    server,
    status,
    training,
)
from madgpu.cli.declaration import Command

COMMANDS: Mapping[str, Command] = {
    command.name: command
    for command in (
        server.install,
        server.up,
        server.down,
        server.demo,
        status.doctor,
        status.devices,
        status.jobs,
        status.models,
        loading.load,
        training.autofit,
        training.fit,
        training.tune,
        inference.predict,
        inference.embed,
        inference.embed_text,
        inference.score,
        inference.evaluate,
        own_code.apply,
        own_code.run,
        reports.features,
        reports.confusion_matrix,
        reports.class_report,
        reports.thresholds,
        reports.feature_importance,
        model_files.plot,
        model_files.tensorboard,
        model_files.export_model,
        model_files.import_model,
        model_files.import_pretrained,
        background.submit,
        background.submissions,
        background.wait,
        background.cancel,
        background.runner,
        roles.usage,
        roles.configure_role,
        roles.configure_host,
        drains.drain,
        drains.undrain,
    )
}

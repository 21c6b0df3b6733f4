"""Commands that write or read a model's files: plot, tensorboard, export and the imports."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import madgpu
from madgpu.cli.declaration import command, flag
from madgpu.cli.flags import (
    ANY_OPTION,
    CONNECTION,
    MODEL,
    REPLACE_MODEL,
    connect,
    option,
    options_for,
    pick,
)
from madgpu.cli.output import show
from madgpu.cli.values import as_names, as_path, as_table
from madgpu.client.terminal import printable


@command(
    "plot",
    "draw learning curves, a search's timeline, and reports",
    example="wine_model",
    flags=[
        MODEL,
        flag(
            "--output", type=as_path, metavar="FILE", help=".png, .svg or .pdf (default: MODEL.png)"
        ),
        flag("--source", type=as_table, metavar="TABLE", help="labelled rows to draw reports on"),
        flag(
            "--time",
            metavar="COLUMN",
            help="the column to draw residuals against (default: the model's date or timestamp)",
        ),
        ANY_OPTION,
        CONNECTION,
    ],
)
def plot(arguments: Namespace) -> None:
    # A quoted table name may hold slashes and dots.
    path = arguments.output or Path(re.sub(r"[^\w-]+", "_", arguments.model).strip("_") + ".png")
    with connect(arguments) as client:
        client.plot(
            arguments.model,
            path,
            source=arguments.source,
            time=arguments.time,
            **options_for(arguments, madgpu.Client.plot),
        )
    show(arguments, {"file": str(path)}, printable(f"Wrote {path}."))


@command(
    "tensorboard",
    "write a fit's or a search's history as event files",
    example="wine_model --output logs/wine",
    flags=[
        MODEL,
        flag(
            "--output",
            type=as_path,
            required=True,
            metavar="DIR",
            help="the directory to write; use a separate one for each model",
        ),
        CONNECTION,
    ],
)
def tensorboard(arguments: Namespace) -> None:
    with connect(arguments) as client:
        runs = client.tensorboard(arguments.model, arguments.output)
    summary = f"Wrote {len(runs)} runs. See them with: tensorboard --logdir {arguments.output}"
    show(arguments, {"runs": list(map(str, runs))}, printable(summary))


@command(
    "export",
    "write a model as a .keras or an .onnx file",
    example="wine_model wine.keras",
    flags=[
        MODEL,
        flag("file", type=as_path, metavar="FILE", help="the file to write"),
        flag(
            "--onnx",
            action="store_true",
            help="write ONNX, which is the default if FILE ends in .onnx",
        ),
        flag(
            "--inputs",
            choices=["tensors", "columns"],
            help="what an ONNX file takes: encoded tensors (the default), or the table's columns",
        ),
        CONNECTION,
    ],
)
def export_model(arguments: Namespace) -> None:
    onnx = arguments.onnx or arguments.inputs or arguments.file.suffix == ".onnx"
    options = {"inputs": arguments.inputs} if arguments.inputs else {}
    with connect(arguments) as client:
        export: Callable[..., bytes] = client.export_onnx if onnx else client.export_model
        size = len(export(arguments.model, arguments.file, **options))
    if not onnx and arguments.file.suffix != ".keras":
        print("note: Keras loads this file only under a name that ends in .keras", file=sys.stderr)
    summary = printable(f"Wrote {arguments.file} ({size:,} bytes).")
    show(arguments, {"file": str(arguments.file), "bytes": size}, summary)


@command(
    "import",
    "store a .keras file as a model",
    example="digits digits.keras --features pixels --label digit --classes 0,1,2,3,4,5,6,7,8,9",
    flags=[
        MODEL,
        flag("file", type=as_path, metavar="FILE", help="the .keras file to read"),
        flag(
            "--features", required=True, metavar="A,B", help="the model's input columns, in order"
        ),
        flag("--label", required=True, metavar="COLUMN", help="the column that the model predicts"),
        flag(
            "--classes",
            type=as_names,
            metavar="A,B",
            help="a classifier's classes, in output order",
        ),
        REPLACE_MODEL,
        ANY_OPTION,
        CONNECTION,
    ],
)
def import_model(arguments: Namespace) -> None:
    flags = pick(arguments, "features", "label", "classes")
    options = options_for(arguments, madgpu.Client.import_model)
    with connect(arguments) as client:
        client.import_model(arguments.model, arguments.file, **flags, **options)
    summary = printable(f"Stored {arguments.file} as {arguments.model}.")
    show(arguments, {"model": arguments.model}, summary)


@command(
    "import-pretrained",
    "store a Hugging Face model, from the hub or a folder",
    example="minilm sentence-transformers/all-MiniLM-L6-v2",
    flags=[
        MODEL,
        flag("name_or_folder", metavar="NAME_OR_FOLDER", help="a name on the hub, or a folder"),
        option("--revision", str, "COMMIT", "a commit, branch or tag on the hub (default: main)"),
        option(
            "--task",
            str,
            "NAME",
            "embedding, classification or cross-encoder (default: what the files suggest)",
        ),
        REPLACE_MODEL,
        ANY_OPTION,
        CONNECTION,
    ],
)
def import_pretrained(arguments: Namespace) -> None:
    options = options_for(arguments, madgpu.Client.import_pretrained)
    with connect(arguments) as client:
        client.import_pretrained(arguments.model, arguments.name_or_folder, **options)
    summary = printable(f"Stored {arguments.name_or_folder} as {arguments.model}.")
    show(arguments, {"model": arguments.model}, summary)

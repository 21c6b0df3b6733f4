"""Commands that apply a model to rows: predict, embed, embed-text, score and evaluate."""

from __future__ import annotations

from argparse import Namespace

import madgpu
from madgpu.cli.declaration import command, flag, together
from madgpu.cli.flags import (
    ANY_OPTION,
    BACKGROUND,
    CONNECTION,
    MODEL,
    PLACEMENT,
    REPLACE_OR_APPEND,
    SOURCE,
    connect,
    option,
    options_for,
    pick,
    switch,
)
from madgpu.cli.output import json_line, show, show_written
from madgpu.cli.values import as_names
from madgpu.client import exact_json
from madgpu.client.terminal import printable, row_table
from madgpu.common.errors import WRONG_OBJECT, MadgpuError

_COLUMN = option("--column", str, "NAME", "the text or the picture that a pretrained model reads")
_ROWS_AND_COLUMNS = together(
    flag(
        "--keep",
        metavar="A,B",
        help="the columns to copy to the result (default: all but the features)",
    ),
    option("--key", str, "A,B", "bring the output up to date; these columns identify a row"),
    _COLUMN,
    switch("--chunks", "give a row for each chunk of a long text, with a pretrained model"),
)


@command(
    "predict",
    "apply a model to a table",
    example="wine_model wine --output guesses",
    flags=[
        MODEL,
        SOURCE,
        flag("--output", metavar="TABLE", help="create this table (default: print)"),
        _ROWS_AND_COLUMNS,
        REPLACE_OR_APPEND,
        PLACEMENT,
        BACKGROUND,
        ANY_OPTION,
        CONNECTION,
    ],
)
def predict(arguments: Namespace) -> None:
    flags = pick(arguments, "model", "source", "output", "keep", "background")
    with connect(arguments) as client:
        result = client.predict(**flags, **options_for(arguments, madgpu.Client.predict))
    show_written(arguments, result, "predictions")


@command(
    "embed",
    "store an embedding for each row of a table",
    example="photo_model photos --output photo_vectors --type vector",
    flags=[
        MODEL,
        SOURCE,
        flag("--output", required=True, metavar="TABLE", help="create this table"),
        _ROWS_AND_COLUMNS,
        option("--layer", str, "NAME", "the layer to read (default: the last hidden layer)"),
        option(
            "--type",
            str,
            "real[]|vector",
            "the type of the embedding column; vector needs pgvector",
        ),
        REPLACE_OR_APPEND,
        PLACEMENT,
        BACKGROUND,
        ANY_OPTION,
        CONNECTION,
    ],
)
def embed(arguments: Namespace) -> None:
    flags = pick(arguments, "model", "source", "output", "keep", "background")
    with connect(arguments) as client:
        result = client.embed(**flags, **options_for(arguments, madgpu.Client.embed))
    show_written(arguments, result, "embeddings")


@command(
    "embed-text",
    "print a pretrained model's embedding of one text",
    example='minilm "a quiet hotel near the sea"',
    flags=[
        MODEL,
        flag("text", metavar="TEXT", help="the text to embed"),
        flag("--prompt", default="query", metavar="NAME", help="the prompt's name (query)"),
        CONNECTION,
    ],
)
def embed_text(arguments: Namespace) -> None:
    with connect(arguments) as client:
        embedding = client.embed_text(arguments.model, arguments.text, arguments.prompt)
    print(json_line({"embedding": embedding} if arguments.json else embedding))


@command(
    "score",
    "apply a model to one row",
    example="""churn '{"tenure": 3, "plan": "basic"}' --probability yes""",
    flags=[
        MODEL,
        flag("row", metavar="JSON", help="an object with the model's features"),
        flag(
            "--probability",
            metavar="CLASS",
            help="print the probability of this class instead of the prediction",
        ),
        flag(
            "--vector",
            action="store_true",
            help="print all probabilities, or all predicted numbers",
        ),
        flag("--label", metavar="COLUMN", help="the label to predict, if the model has several"),
        CONNECTION,
    ],
)
def score(arguments: Namespace) -> None:
    if arguments.vector and arguments.probability is not None:
        raise MadgpuError("--vector and --probability contradict each other; give one")
    try:
        row = exact_json.loads(arguments.row)
    except ValueError as error:
        raise MadgpuError(f"the row is not JSON ({error}); put it in single quotes") from None
    model, label = arguments.model, arguments.label
    answer: object
    with connect(arguments) as client:
        if arguments.vector:
            answer = client.predict_vector(model, row, label=label)
        elif arguments.probability is not None:
            answer = client.predict_probability(model, row, arguments.probability, label=label)
        else:
            try:
                answer = client.predict_class(model, row, label=label)
            except MadgpuError as error:
                if error.sqlstate != WRONG_OBJECT:
                    raise
                answer = client.predict_value(model, row, label=label)
    show(arguments, {"prediction": answer}, printable("NULL" if answer is None else str(answer)))


@command(
    "evaluate",
    "measure a model on labelled rows",
    example="wine_model wine_test",
    flags=[
        MODEL,
        SOURCE,
        option(
            "--metrics", as_names, "A,B", "the metrics to compute (default: those of the training)"
        ),
        option("--label", str, "COLUMN", "the right answers, for a pretrained model"),
        _COLUMN,
        PLACEMENT,
        ANY_OPTION,
        CONNECTION,
    ],
)
def evaluate(arguments: Namespace) -> None:
    options = options_for(arguments, madgpu.Client.evaluate)
    with connect(arguments) as client:
        result = client.evaluate(arguments.model, arguments.source, **options)
    show(arguments, result, row_table(result))

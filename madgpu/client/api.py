"""The Python client. Each method is one of the extension's SQL functions or views."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import psycopg
from psycopg import sql

from madgpu.client import checkpoints, expressions, few_rows, frozen_layers, keras_objects, sources
from madgpu.client.background import follow, submit_call
from madgpu.client.connections import Link, link_to
from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.dataset import LABEL_COLUMN
from madgpu.client.loading.load import load
from madgpu.client.names import quoted, table_identifier
from madgpu.client.progress import Reporter
from madgpu.client.results import Result, Row, as_dataframe
from madgpu.client.session import Session
from madgpu.client.sources import ROW_NUMBER, Source
from madgpu.errors import UNDEFINED_TABLE, MadgpuError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A connection string, a psycopg 3 Connection, or a SQLAlchemy Engine or Connection.
Database = Any
# A table's name, or what `Client.load` takes, with a file given as a Path.
Data = Any
# Values by column name, as a dict or a pandas Series.
OneRow = Any
# A DataFrame when pandas is installed, else a list of dicts.
Rows = Any
# Comma-separated as in SQL, or a list of exact names.
Columns = str | Sequence[str]


def connect(
    dsn_or_connection: Database = "",
    *,
    progress: bool = True,
    dataframes: bool = True,
) -> Client:
    """Connect by a connection string, MADGPU_DSN or the PG* variables, or use a connection.

    A connection of your own stays yours: the client never commits, rolls back or closes it.
    """
    return Client(link_to(dsn_or_connection), progress=progress, dataframes=dataframes)


class Client:
    """Made by `connect`. Further keyword arguments of a method are its SQL function's options."""

    def __init__(
        self,
        connection: psycopg.Connection[Any] | Link,
        *,
        progress: bool = True,
        dataframes: bool = True,
    ) -> None:
        self._link = connection if isinstance(connection, Link) else Link(connection)
        self.connection = self._link.connection
        self._session = Session(self.connection, self._link.before_use)
        self._reporter = Reporter(show_progress=progress)
        self._dataframes = dataframes

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.close()

    def query(self, statement: str, *parameters: Any) -> Rows:
        """Run any SQL, with %s for each parameter."""
        with self._reporter.listening(self.connection):
            return self._rows(self._session.query(statement, parameters or None))

    def load(
        self,
        data: Any,
        table: str,
        *,
        replace: bool = False,
        append: bool = False,
        key: str | None = None,
        columns: Sequence[str] | None = None,
        **csv_options: Any,
    ) -> Row:
        """Copy data into a table, all or nothing. Returns `table`, `rows` and `columns`.

        `data` is the path of a CSV, Parquet or .npz file, a DataFrame of pandas or Polars, an
        Arrow table or stream, a NumPy array, an (x, y) pair, a dict of columns or a list of dicts.
        """
        options = CsvOptions.from_keywords(csv_options)
        with self._reporter.listening(self.connection), self._session.loading():
            return load(
                self.connection,
                data,
                table,
                replace=replace,
                append=append,
                key=key,
                columns=[columns] if isinstance(columns, str) else columns,
                options=options,
                note=self._reporter.note,
            )

    def fit(
        self,
        model: str,
        source: Data,
        label: Columns | None = None,
        *,
        features: Columns | None = None,
        architecture: Any = None,
        compile_params: str | Mapping[str, Any] | None = None,
        epochs: int = 10,
        batch_size: int | None = None,
        validation: Data = None,
        checkpoint_every: int | None = None,
        background: bool = False,
        **options: Any,
    ) -> Any:
        """Train a model and store it as the table `model`. Returns fit's row.

        `architecture` is Keras JSON, or a keras.Model: its layers and compile settings are used,
        and the weights of its frozen and adapted layers; with `initial_weights=True`, all of them.
        `checkpoint_every` commits after so many epochs, and the same
        call then resumes an interrupted fit. With `background`, it returns a submission's id.
        """
        if checkpoint_every is not None:
            if background:
                raise MadgpuError("a background job checkpoints itself; leave checkpoint_every out")
            checkpoints.require_stages_possible(self._session, checkpoint_every, epochs, options)
        arguments = _training_arguments(source, label, features, architecture, compile_params)
        arguments.update(model=model, epochs=epochs, batch_size=batch_size, options=options)
        if background:
            arguments.update(source=source, validation=validation)
            return self._submit("fit", arguments, [architecture])
        source, validation = sources.rereadable(source), sources.rereadable(validation)
        make_tables = partial(self._training_tables, source, validation, label)
        with_state = partial(frozen_layers.with_their_state, self._session, [architecture])
        with self._reporter.listening(self.connection):
            if checkpoint_every is not None:
                # The same rows on the same segments, so that a resumed fit gives the same model.
                make_tables = partial(make_tables, repeatable=True)
                return checkpoints.fit_in_stages(
                    self._session,
                    self._reporter,
                    arguments,
                    make_tables,
                    with_state,
                    checkpoint_every,
                )
            with self._session.atomic(), make_tables() as tables, with_state(options) as chosen:
                arguments.update(options=chosen)
                return self._session.call("fit", **arguments, **sources.names(tables)).rows[0]

    def autofit(
        self,
        model: str,
        source: Data,
        label: Columns | None = None,
        *,
        features: Columns | None = None,
        validation: Data = None,
        background: bool = False,
        **options: Any,
    ) -> Any:
        """Train on a table as it is: madgpu chooses the encodings, the network and when to stop."""
        if background:
            given = {"model": model, "source": source, "validation": validation, "options": options}
            return self._submit("autofit", {**given, **_columns(source, label, features)})
        with (
            self._reporter.listening(self.connection),
            self._session.atomic(),
            self._training_tables(source, validation, label) as tables,
        ):
            arguments = {**_columns(source, label, features), **sources.names(tables)}
            return self._session.call("autofit", model=model, options=options, **arguments).rows[0]

    def tune(
        self,
        model: str,
        source: Data,
        label: Columns | None = None,
        space: Mapping[str, Any] | None = None,
        *,
        features: Columns | None = None,
        architecture: Any = None,
        compile_params: str | Mapping[str, Any] | None = None,
        epochs: int = 10,
        batch_size: int | None = None,
        validation: Data = None,
        background: bool = False,
        **options: Any,
    ) -> Rows:
        """Search `space`, store the best trial as `model`, and return one row a trial."""
        if not isinstance(space, Mapping):
            raise MadgpuError('tune needs a space, such as space={"learning_rate": [0.01, 0.001]}')
        arguments = _training_arguments(source, label, features, architecture, compile_params)
        arguments.update(model=model, epochs=epochs, batch_size=batch_size, options=options)
        choices = space.get("architecture")
        models = [architecture, *(choices if isinstance(choices, (list, tuple)) else ())]
        if background:
            arguments.update(source=source, validation=validation)
            return self._submit(
                "tune", {**arguments, "space": keras_objects.plain_space(space)}, models
            )
        with (
            self._reporter.listening(self.connection),
            self._session.atomic(),
            self._training_tables(source, validation, label) as tables,
            frozen_layers.with_their_state(self._session, models, options) as chosen,
        ):
            arguments.update(sources.names(tables), options=chosen)
            trials = self._session.call("tune", space=keras_objects.plain_space(space), **arguments)
        return self._rows(trials)

    def predict(
        self,
        model: str,
        source: Data,
        output: str | None = None,
        *,
        keep: Columns | None = None,
        background: bool = False,
        **options: Any,
    ) -> Any:
        """Return the predictions, or with `output` store them there and return their number.

        For data from memory they are in the order of its rows.
        """
        return self._write("predict", model, source, output, keep, background, options)

    def embed(
        self,
        model: str,
        source: Data,
        output: str | None = None,
        *,
        keep: Columns | None = None,
        background: bool = False,
        **options: Any,
    ) -> Any:
        """As `predict`, with a column `embedding`: the output of the last hidden `layer`."""
        return self._write("embed", model, source, output, keep, background, options)

    def predict_class(self, model: str, row: OneRow, *, label: str | None = None) -> str | None:
        """The likeliest class of one row, as text. None if the row has no prediction."""
        return cast("str | None", self._one("predict_class", model, row, label))

    def predict_probability(
        self, model: str, row: OneRow, class_name: Any, *, label: str | None = None
    ) -> float | None:
        """The probability that one row has this class."""
        text = expressions.class_text(class_name)
        return cast("float | None", self._one("predict_probability", model, row, text, label))

    def predict_value(self, model: str, row: OneRow, *, label: str | None = None) -> float | None:
        """A regressor's prediction for one row."""
        return cast("float | None", self._one("predict_value", model, row, label))

    def predict_vector(
        self, model: str, row: OneRow, *, label: str | None = None
    ) -> list[Any] | None:
        """All of one row's probabilities, or of its predicted numbers."""
        return cast("list[Any] | None", self._one("predict_vector", model, row, label))

    def evaluate(self, model: str, source: Data, **options: Any) -> Row:
        """The model's `loss` and `metrics` over all `rows` of labelled data."""
        return self._scored("evaluate", model, source, options).rows[0]

    def confusion_matrix(self, model: str, source: Data, **options: Any) -> Rows:
        """The `rows` of each pair of an `actual` and a `predicted` class that occurs."""
        return self._rows(self._scored("confusion_matrix", model, source, options))

    def class_report(self, model: str, source: Data, **options: Any) -> Rows:
        """Each class's `rows`, `precision`, `recall`, `f1` and `auc`."""
        return self._rows(self._scored("class_report", model, source, options))

    def thresholds(self, model: str, source: Data, **options: Any) -> Rows:
        """What it would mean to flag the rows at or above each probability of one class."""
        return self._rows(self._scored("thresholds", model, source, options))

    def feature_importance(self, model: str, source: Data, **options: Any) -> Rows:
        """The rise in loss when each column is shuffled, the largest first."""
        return self._rows(self._scored("feature_importance", model, source, options))

    def features(self, model: str) -> Rows:
        """How each column reaches the network, or why it was left out."""
        return self._rows(self._call("features", model=model))

    def history(self, model: str) -> Rows:
        """One row an epoch."""
        return self._rows(self._call("history", model=model))

    def trials(self, model: str) -> Rows:
        """One row a trial of the search that made the model; none if it was not tuned."""
        return self._rows(self._call("trials", model=model))

    def trial_history(self, model: str) -> Rows:
        """One row for each epoch of each trial."""
        return self._rows(self._call("trial_history", model=model))

    def tensorboard(self, model: str, directory: str | os.PathLike[str]) -> list[Path]:
        """Write the history, or each trial's, as TensorBoard's event files. Returns the runs."""
        from madgpu.client.event_files import write_runs

        rows = [
            self._call(name, model=model).rows for name in ("history", "trials", "trial_history")
        ]
        return write_runs(Path(directory).expanduser(), *rows)

    def plot(
        self,
        model: str,
        path: str | os.PathLike[str] | None = None,
        *,
        source: Data = None,
        **options: Any,
    ) -> Figure:
        """Learning curves and, for a search, which trial ran where and when. Saved to `path`.

        With labelled rows as `source`, it draws the reports on them too.
        """
        from madgpu.client import plot

        if options and source is None:
            raise MadgpuError(f'"{next(iter(options))}" is for the reports; give their source too')
        history = self._call("history", model=model).rows
        trials = self._call("trials", model=model).rows
        gpus = self._session.query("SELECT * FROM madgpu.gpus").rows if trials else []
        stored, reports = self._session.stored_model(model) or {}, {}
        if source is not None:
            with self._scoring_table(model, source, numbered=False) as table:
                for name, own in plot.wanted_reports(stored, options).items():
                    reports[name] = self._session.call(
                        name, model=model, source=table.table, options=own
                    ).rows
        figure = plot.draw(model, history, trials, gpus, stored.get("best_epoch"), reports)
        if path is not None:
            plot.save(figure, Path(path).expanduser())
        return figure

    def devices_used(self, model: str) -> Rows:
        """Where the model was trained, as each worker reported it."""
        return self._rows(self._call("devices_used", model=model))

    def device_map(self, **options: Any) -> Rows:
        """Where a job with these placement options would run, and why."""
        return self._rows(self._call("device_map", options=options))

    def doctor(self) -> Rows:
        """One row a check of each host's installation and GPUs."""
        return self._rows(self._call("doctor"))

    def models(self) -> Rows:
        return self.query("SELECT * FROM madgpu.models ORDER BY model")

    def gpus(self) -> Rows:
        return self.query("SELECT * FROM madgpu.gpus ORDER BY hostname, gpu_index")

    def hosts(self) -> Rows:
        return self.query("SELECT * FROM madgpu.hosts ORDER BY hostname")

    def jobs(self) -> Rows:
        return self.query("SELECT * FROM madgpu.jobs ORDER BY started_at")

    def submit(self, statement: str, **options: Any) -> int:
        """Have the runner run one SQL statement after the commit. Returns the submission's id."""
        return int(self._call("submit", statement=statement, options=options).rows[0]["submit"])

    def submissions(self) -> Rows:
        return self.query("SELECT * FROM madgpu.submissions ORDER BY id")

    def submission(self, id: int) -> Row:
        """One row of `submissions`."""
        for row in self._session.query("SELECT * FROM madgpu.submissions WHERE id = %s", [id]).rows:
            return row
        raise MadgpuError(f"there is no submission {id}; see submissions()")

    def wait(self, id: int, seconds: float | None = None) -> str:
        """Show a submission's progress, and return its state once final or when the time is up."""
        with self._reporter.listening(self.connection):
            return follow(self._session, self._reporter, int(id), seconds)

    def cancel(self, id: int) -> bool:
        """Whether there was something to cancel."""
        return bool(self._call("cancel", id=id).rows[0]["cancel"])

    def usage(self) -> Rows:
        """One row for each job that has ended."""
        return self.query("SELECT * FROM madgpu.usage ORDER BY finished_at")

    def configure_role(self, role: str, **settings: Any) -> None:
        """Replace the settings of a role, or with "*" the default."""
        self._call("configure_role", role=role, settings=settings)

    def configure_host(self, hostname: str, **settings: Any) -> None:
        """Replace the settings of a host, or with "*" the default."""
        self._call("configure_host", hostname=hostname, settings=settings)

    def export_model(self, model: str, path: str | os.PathLike[str] | None = None) -> bytes:
        """The model as a .keras file, which is also written to `path` if that is given."""
        return self._export("export_model", model, path)

    def export_onnx(self, model: str, path: str | os.PathLike[str] | None = None) -> bytes:
        """The model as an ONNX file, which takes and gives what the .keras file does."""
        return self._export("export_onnx", model, path)

    def keras_model(self, model: str) -> Any:
        """The model as a keras.Model, with the scaling of its numeric features."""
        return keras_objects.load_model(self.export_model(model))

    def import_model(
        self,
        model: str,
        keras_file: Any,
        features: Columns,
        label: Columns,
        classes: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        """Store a keras.Model, or a .keras file's path or bytes. `classes` are in output order."""
        self._call(
            "import_model",
            model=model,
            keras_file=keras_objects.keras_file(keras_file),
            features=_exact_column_list(features),
            label=_exact_column_list(label),
            classes=None if classes is None else [str(name) for name in classes],
            options=options,
        )

    def _write(
        self,
        function: str,
        model: str,
        source: Data,
        output: str | None,
        keep: Columns | None,
        background: bool,
        options: Mapping[str, Any],
    ) -> Any:
        if background:
            if output is None:
                raise MadgpuError("a background job stores its predictions; name an output table")
            given = {"model": model, "source": source, "output": output, "options": options}
            return self._submit(function, {**given, "keep": _column_list(keep)})
        data, kept, result = self._named(model, source), _column_list(keep), None
        if function == "predict" and output is None and not options:
            with self._reporter.listening(self.connection), self._session.atomic():
                small = few_rows.as_small_dataset(sources.without_index(data), self._reporter.note)
                result = few_rows.predict(self._session, model, small, kept) if small else None
        if result is None:
            with self._scoring_table(model, data, numbered=True) as table:
                if table.is_temporary and kept is not None:
                    kept = f"{ROW_NUMBER}, {kept}" if kept else ROW_NUMBER
                call = partial(
                    self._session.call, function, model=model, source=table.table, keep=kept
                )
                if output is not None:
                    return call(output=output, options=options).rows[0][function]
                with sources.temporary_table(self._session) as output:
                    call(output=output, options=options)
                    result = self._read_predictions(output, table.is_temporary)
        predictions = self._rows(result)
        if self._dataframes and sources.is_dataframe(source) and len(predictions) == len(source):
            predictions.index = source.index
        return predictions

    def _call(self, function: str, **arguments: Any) -> Result:
        with self._reporter.listening(self.connection):
            return self._session.call(function, **arguments)

    def _submit(
        self, function: str, arguments: Mapping[str, Any], models: Sequence[Any] = ()
    ) -> int:
        with self._reporter.listening(self.connection):
            return submit_call(self._session, function, arguments, models)

    def _export(self, function: str, model: str, path: str | os.PathLike[str] | None) -> bytes:
        with self._reporter.listening(self.connection):
            # As text, a bytea would cross at twice its size.
            result = self._session.query(f"SELECT madgpu.{function}(%s)", [model], binary=True)
        content = bytes(result.rows[0][function])
        if path is not None:
            Path(path).expanduser().write_bytes(content)
        return content

    def _one(self, function: str, model: str, row: OneRow, *texts: str | None) -> Any:
        statement = f"SELECT madgpu.{function}(%s, %s::json{', %s' * len(texts)})"
        with self._reporter.listening(self.connection):
            parameters = [model, expressions.as_json(row), *texts]
            result = self._session.query(statement, parameters, binary=True)
        return result.rows[0][function]

    def _scored(
        self, function: str, model: str, source: Data, options: Mapping[str, Any]
    ) -> Result:
        with self._scoring_table(model, source, numbered=False) as table:
            return self._session.call(function, model=model, source=table.table, options=options)

    def _rows(self, result: Result) -> Rows:
        if not self._dataframes:
            return result.rows
        try:
            return as_dataframe(result)
        except ImportError:
            return result.rows

    @contextmanager
    def _training_tables(
        self, source: Data, validation: Data, label: Columns | None, *, repeatable: bool = False
    ) -> Iterator[dict[str, Source]]:
        given = {"source": source} | ({} if validation is None else {"validation": validation})
        pair_label = label if isinstance(label, str) else LABEL_COLUMN
        given = {name: sources.with_label_named(data, pair_label) for name, data in given.items()}
        with ExitStack() as stack:
            yield {
                name: stack.enter_context(
                    sources.as_table(
                        self._session, data, self._reporter.note, repeatable=repeatable
                    )
                )
                for name, data in given.items()
            }

    def _named(self, model: str, data: Data) -> Data:
        data = sources.rereadable(data)
        if not sources.lacks_names(data):
            return data
        stored = self._session.stored_model(model)
        if stored is None or not stored["features"]:
            raise MadgpuError(f"there is no readable model {model}; see models()", UNDEFINED_TABLE)
        return sources.named_for_model(data, stored["features"], stored["label"])

    @contextmanager
    def _scoring_table(self, model: str, data: Data, *, numbered: bool) -> Iterator[Source]:
        data = self._named(model, data)
        with (
            self._reporter.listening(self.connection),
            self._session.atomic(),
            sources.as_table(self._session, data, self._reporter.note, numbered=numbered) as table,
        ):
            yield table

    def _read_predictions(self, output: str, is_numbered: bool) -> Result:
        order = sql.SQL(f"ORDER BY {ROW_NUMBER}" if is_numbered else "")
        result = self._session.query(
            sql.SQL("SELECT * FROM {} {}").format(table_identifier(output), order)
        )
        if is_numbered:
            result.columns.remove(ROW_NUMBER)
            for row in result.rows:
                del row[ROW_NUMBER]
        return result


def _column_list(columns: Columns | None) -> str | None:
    if columns is None or isinstance(columns, str):
        return columns
    return ", ".join(quoted(str(name)) for name in columns)


def _exact_column_list(columns: Columns) -> str | None:
    """With no table to compare them to, the server would fold unquoted names to lower case."""
    if isinstance(columns, str):
        columns = [name.strip() for name in next(csv.reader([columns], skipinitialspace=True))]
    return _column_list(columns)


def _columns(source: Data, label: Columns | None, features: Columns | None) -> dict[str, Any]:
    if label is None and not isinstance(source, tuple):
        raise MadgpuError("name the column to predict with label=, or pass an (x, y) pair")
    return {
        "label": LABEL_COLUMN if label is None else _column_list(label),
        "features": _column_list(features),
    }


def _training_arguments(
    source: Data,
    label: Columns | None,
    features: Columns | None,
    architecture: Any,
    compile_params: str | Mapping[str, Any] | None,
) -> dict[str, Any]:
    return {
        **_columns(source, label, features),
        "architecture": keras_objects.architecture_json(architecture),
        "compile_params": keras_objects.compile_text(compile_params, architecture),
    }

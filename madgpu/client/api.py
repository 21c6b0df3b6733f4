"""The Python client. Each method is one of the extension's SQL functions or views."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import psycopg

from madgpu.client import (
    checkpoints,
    expressions,
    frozen_layers,
    functions,
    keras_objects,
    predictions,
    pretrained,
    reservations,
    sources,
    training,
)
from madgpu.client.background import follow, submit_call
from madgpu.client.connections import Link, link_to
from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.load import load
from madgpu.client.names import Columns, column_list, exact_column_list
from madgpu.client.progress import Reporter
from madgpu.client.results import Result, Row, as_dataframe
from madgpu.client.session import Session, to_json
from madgpu.common.errors import NOT_READY, MadgpuError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A connection string, a psycopg 3 Connection, or a SQLAlchemy Engine or Connection.
Database = Any
# A table's name, or what `Client.load` takes, with a file given as a Path.
Data = Any
# Values by column name, as a dict or a pandas Series.
OneRow = Any
# A DataFrame, or a list of dicts with `dataframes=False` or without pandas.
Rows = Any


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
    """`connect` makes a client. A method's extra keyword arguments are its SQL options."""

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

    def reporting(self) -> AbstractContextManager[None]:
        """Make the calls in a `with` block count as one, so that each note is printed once."""
        return self._reporter.listening(self.connection)

    def query(self, statement: str, *parameters: Any) -> Rows:
        """Run any SQL, with %s for each parameter."""
        with self.reporting():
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
        with self.reporting(), self._session.loading():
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

        `architecture` is Keras JSON or a keras.Model. From a model, the fit takes the layers, the
        compile settings, and the weights of frozen and adapted layers. With `initial_weights=True`
        it takes all the weights.

        `checkpoint_every` commits after that many epochs, so that the same call can resume an
        interrupted fit. With `background`, the method returns a submission's id.
        """
        if checkpoint_every is not None:
            if background:
                raise MadgpuError("a background job checkpoints itself; leave checkpoint_every out")
            checkpoints.require_stages_possible(self._session, checkpoint_every, epochs, options)
        arguments = training.arguments(source, label, features, architecture, compile_params)
        arguments.update(model=model, epochs=epochs, batch_size=batch_size, options=options)
        if background:
            arguments.update(source=source, validation=validation)
            return self._submit("fit", arguments, [architecture])
        source, validation = sources.rereadable(source), sources.rereadable(validation)
        make_tables = partial(
            training.tables, self._session, self._reporter.note, source, validation, label
        )
        with_state = partial(frozen_layers.with_their_state, self._session, [architecture])
        with self.reporting():
            if checkpoint_every is not None:
                # Rows must go to the same segments each time, so that a resumed fit gives the same
                # model.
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
            return self._submit("autofit", {**given, **training.columns(source, label, features)})
        with (
            self.reporting(),
            self._session.atomic(),
            training.tables(
                self._session, self._reporter.note, source, validation, label
            ) as tables,
        ):
            arguments = {**training.columns(source, label, features), **sources.names(tables)}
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
        """Search `space`, store the best trial as `model`, and return a row for each trial."""
        if not isinstance(space, Mapping):
            raise MadgpuError('tune needs a space, such as space={"learning_rate": [0.01, 0.001]}')
        arguments = training.arguments(source, label, features, architecture, compile_params)
        arguments.update(model=model, epochs=epochs, batch_size=batch_size, options=options)
        choices = space.get("architecture")
        models = [architecture, *(choices if isinstance(choices, (list, tuple)) else ())]
        if background:
            arguments.update(source=source, validation=validation)
            return self._submit(
                "tune", {**arguments, "space": keras_objects.plain_space(space)}, models
            )
        with (
            self.reporting(),
            self._session.atomic(),
            training.tables(
                self._session, self._reporter.note, source, validation, label
            ) as tables,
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

        Predictions for data from memory are in the order of its rows.
        """
        return self._apply_model("predict", model, source, output, keep, background, options)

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
        """Work like `predict`, but give a column `embedding`.

        It has a pretrained embedder's vectors, or the output of a Keras model's hidden layer.
        """
        return self._apply_model("embed", model, source, output, keep, background, options)

    def embed_text(
        self, model: str, text: str | None, prompt: str | None = "query"
    ) -> list[float] | None:
        """Return a pretrained model's vector for one text. `prompt` names one of its prompts."""
        with self.reporting():
            statement = "SELECT madgpu.embed_text(%s, %s, %s)"
            result = self._session.query(statement, [model, text, prompt], binary=True)
        return cast("list[float] | None", result.rows[0]["embed_text"])

    def create_function(
        self,
        function: Callable[..., Any],
        returns: str | Mapping[str, Any],
        *,
        name: str | None = None,
        replace: bool = False,
    ) -> str:
        """Create a function for `apply` from a Python function's source, and return its name.

        `returns` lists the output's columns, as "id bigint, score real" or as a dict of SQL or
        Python types. The first parameter gets the batches, and the others become SQL arguments.
        """
        with self.reporting():
            return functions.create(self._session, function, returns, name, replace)

    def apply(
        self,
        function: str,
        source: Data,
        output: str | None = None,
        *,
        arguments: Mapping[str, Any] | None = None,
        group_by: Columns | None = None,
        background: bool = False,
        **options: Any,
    ) -> Any:
        """Run a function over the source's rows on the GPUs, and return the rows that it gives.

        With `output`, store them in that table and return their number.
        """
        if not isinstance(function, str):
            raise MadgpuError("apply takes a function's name; create_function() returns one")
        given = {
            "function": function,
            "arguments": None if arguments is None else functions.arguments_json(arguments),
            "group_by": column_list(group_by),
            "options": options,
        }
        if background:
            if output is None:
                raise MadgpuError("a background job stores its results; name an output table")
            return self._submit("apply", {**given, "source": source, "output": output})
        session = self._session
        with (
            self.reporting(),
            session.atomic(),
            sources.as_table(session, source, self._reporter.note) as table,
        ):
            call = partial(session.call, "apply", source=table.table, **given)
            if output is not None:
                return int(call(output=output).rows[0]["apply"])
            with sources.temporary_table(session) as temporary:
                call(output=temporary)
                return self._rows(predictions.read(session, temporary, is_numbered=False))

    @contextmanager
    def reserve(self, gpus: int = 1, **options: Any) -> Iterator[Rows]:
        """Wait for GPUs, and hold them for the length of a `with` block. Gives a row for each.

        The end of the block raises an error if the reservation was lost meanwhile.
        """
        with reservations.beside(self._session, self._reporter, {"gpus": gpus, **options}) as held:
            yield self._rows(held)

    def predict_class(self, model: str, row: OneRow, *, label: str | None = None) -> str | None:
        """Return the likeliest class of one row as text, or None if it has no prediction."""
        return cast("str | None", self._predict_one("predict_class", model, row, label))

    def predict_probability(
        self, model: str, row: OneRow, class_name: Any, *, label: str | None = None
    ) -> float | None:
        """Return the probability that one row has this class."""
        text = expressions.class_text(class_name)
        return cast(
            "float | None", self._predict_one("predict_probability", model, row, text, label)
        )

    def predict_value(self, model: str, row: OneRow, *, label: str | None = None) -> float | None:
        """Return a regressor's prediction for one row."""
        return cast("float | None", self._predict_one("predict_value", model, row, label))

    def predict_vector(
        self, model: str, row: OneRow, *, label: str | None = None
    ) -> list[Any] | None:
        """Return all of one row's probabilities, or all of its predicted numbers."""
        return cast("list[Any] | None", self._predict_one("predict_vector", model, row, label))

    def evaluate(self, model: str, source: Data, **options: Any) -> Row:
        """Measure the model on labelled data, and return `rows`, `loss` and `metrics`."""
        return self._report("evaluate", model, source, options).rows[0]

    def confusion_matrix(self, model: str, source: Data, **options: Any) -> Rows:
        """Count the `rows` for each pair of an `actual` and a `predicted` class that occurs."""
        return self._rows(self._report("confusion_matrix", model, source, options))

    def class_report(self, model: str, source: Data, **options: Any) -> Rows:
        """Return each class's `rows`, `precision`, `recall`, `f1` and `auc`."""
        return self._rows(self._report("class_report", model, source, options))

    def thresholds(self, model: str, source: Data, **options: Any) -> Rows:
        """Return the precision and the recall of one class at each threshold of probability."""
        return self._rows(self._report("thresholds", model, source, options))

    def feature_importance(self, model: str, source: Data, **options: Any) -> Rows:
        """Return how much the loss rises when each column is shuffled, the largest first."""
        return self._rows(self._report("feature_importance", model, source, options))

    def features(self, model: str) -> Rows:
        """Show how each column is encoded for the network, or why it was left out."""
        return self._rows(self._call("features", model=model))

    def history(self, model: str) -> Rows:
        """Return a row for each epoch of the training."""
        return self._rows(self._call("history", model=model))

    def trials(self, model: str) -> Rows:
        """Return a row for each trial of the model's search, or none if it was not tuned."""
        return self._rows(self._call("trials", model=model))

    def trial_history(self, model: str) -> Rows:
        """Return a row for each epoch of each trial."""
        return self._rows(self._call("trial_history", model=model))

    def tensorboard(self, model: str, directory: str | os.PathLike[str]) -> list[Path]:
        """Write the model's and its trials' histories for TensorBoard. Return the runs' paths."""
        with _plots_extra():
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
        time: str | None = None,
        **options: Any,
    ) -> Figure:
        """Draw the learning curves and a search's timeline, and save them if `path` is given.

        With labelled rows as `source`, it draws the reports on them too. For a regressor those
        include its residuals over the column `time`, which by default is the model's own date.
        """
        with _plots_extra():
            from madgpu.client import model_figure, plot

        with self.reporting():
            figure = model_figure.make(
                self._session, self._reporter.note, model, source, time, options
            )
        if path is not None:
            plot.save(figure, Path(path).expanduser())
        return figure

    def devices_used(self, model: str) -> Rows:
        """Show where the model was trained, as each worker reported it."""
        return self._rows(self._call("devices_used", model=model))

    def device_map(self, **options: Any) -> Rows:
        """Show where a job with these placement options would run, and why."""
        return self._rows(self._call("device_map", options=options))

    def doctor(self) -> Rows:
        """Check each host's installation and GPUs, and return a row for each check."""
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
        """Return one row of `submissions`."""
        for row in self._session.query("SELECT * FROM madgpu.submissions WHERE id = %s", [id]).rows:
            return row
        raise MadgpuError(f"there is no submission {id}; see submissions()")

    def wait(self, id: int, seconds: float | None = None) -> str:
        """Show a submission's progress until it ends or the time is up, and return its state."""
        with self.reporting():
            return follow(self._session, self._reporter, int(id), seconds)

    def cancel(self, id: int) -> bool:
        """Cancel a submission, and return whether there was anything to cancel."""
        return bool(self._call("cancel", id=id).rows[0]["cancel"])

    def usage(self) -> Rows:
        """Return a row for each job that has ended."""
        return self.query("SELECT * FROM madgpu.usage ORDER BY finished_at")

    def plot_usage(
        self, path: str | os.PathLike[str] | None = None, *, days: float | None = None
    ) -> Figure:
        """Draw each GPU's timeline by role, and save it if `path` is given."""
        with _plots_extra():
            from madgpu.client import plot, usage_plot

        figure = usage_plot.make(self._session, days)
        if path is not None:
            plot.save(figure, Path(path).expanduser())
        return figure

    def drain(
        self, hostname: str, gpu: int | str | None = None, reason: str | None = None, **options: Any
    ) -> Rows:
        """Keep new jobs off a GPU, or off all of a host's. Return the jobs that still hold it."""
        name = None if gpu is None else str(gpu)
        return self._rows(
            self._call("drain", hostname=hostname, gpu=name, reason=reason, options=options)
        )

    def undrain(self, hostname: str, gpu: int | str | None = None) -> None:
        """Put a drained or faulty GPU, or all of a host's, back in service."""
        self._call("undrain", hostname=hostname, gpu=None if gpu is None else str(gpu))

    def configure_role(self, role: str, **settings: Any) -> None:
        """Replace the settings of a role, or the default settings if the name is "*"."""
        self._call("configure_role", role=role, settings=settings)

    def configure_host(self, hostname: str, **settings: Any) -> None:
        """Replace the settings of a host, or the default settings if the name is "*"."""
        self._call("configure_host", hostname=hostname, settings=settings)

    def export_model(self, model: str, path: str | os.PathLike[str] | None = None) -> bytes:
        """Return the model as a .keras file, and write it to `path` if that is given."""
        return self._export("export_model", model, path)

    def export_onnx(
        self, model: str, path: str | os.PathLike[str] | None = None, **options: Any
    ) -> bytes:
        """Return the model as an ONNX file, with the same inputs and outputs as its .keras file.

        With `inputs="columns"`, the file takes the table's columns and gives predict's answers.
        """
        return self._export("export_onnx", model, path, options)

    def keras_model(self, model: str) -> Any:
        """Return the model as a keras.Model, which includes the scaling of its numeric features."""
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
            features=exact_column_list(features),
            label=exact_column_list(label),
            classes=None if classes is None else [str(name) for name in classes],
            options=options,
        )

    def import_pretrained(
        self, model: str, name_or_folder: str | os.PathLike[str], **options: Any
    ) -> None:
        """Store a Hugging Face model, from a folder or from the hub, as the table `model`.

        The options are `replace`, `tag`, `revision`, `task` and `prompts`.
        """
        with self.reporting():
            pretrained.import_pretrained(self._session, model, name_or_folder, options)

    def _apply_model(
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
            return self._submit(function, {**given, "keep": column_list(keep)})
        with self.reporting():
            result = predictions.run(
                self._session,
                self._reporter.note,
                function,
                model,
                source,
                output,
                column_list(keep),
                options,
            )
        if isinstance(result, int):
            return result
        rows = self._rows(result)
        if self._dataframes and sources.is_dataframe(source) and len(rows) == len(source):
            rows.index = source.index
        return rows

    def _call(self, function: str, **arguments: Any) -> Result:
        with self.reporting():
            return self._session.call(function, **arguments)

    def _submit(
        self, function: str, arguments: Mapping[str, Any], models: Sequence[Any] = ()
    ) -> int:
        with self.reporting():
            return submit_call(self._session, function, arguments, models)

    def _export(
        self,
        function: str,
        model: str,
        path: str | os.PathLike[str] | None,
        options: Mapping[str, Any] | None = None,
    ) -> bytes:
        arguments = [model, to_json(options)] if options else [model]
        statement = f"SELECT madgpu.{function}({', '.join('%s' for _ in arguments)})"
        with self.reporting():
            # Sent as text, a bytea would take twice its size.
            result = self._session.query(statement, arguments, binary=True)
        content = bytes(result.rows[0][function])
        if path is not None:
            Path(path).expanduser().write_bytes(content)
        return content

    def _predict_one(self, function: str, model: str, row: OneRow, *texts: str | None) -> Any:
        placeholders = ", ".join(["%s", "%s::json", *("%s" for _ in texts)])
        statement = f"SELECT madgpu.{function}({placeholders})"
        with self.reporting():
            parameters = [model, expressions.as_json(row), *texts]
            result = self._session.query(statement, parameters, binary=True)
        return result.rows[0][function]

    def _report(
        self, function: str, model: str, source: Data, options: Mapping[str, Any]
    ) -> Result:
        with (
            self.reporting(),
            sources.scoring_table(self._session, model, source, self._reporter.note) as table,
        ):
            return self._session.call(function, model=model, source=table.table, options=options)

    def _rows(self, result: Result) -> Rows:
        if not self._dataframes:
            return result.rows
        try:
            return as_dataframe(result)
        except ImportError:
            return result.rows


@contextmanager
def _plots_extra() -> Iterator[None]:
    """Explain a failed import of a library that the light client leaves out."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MadgpuError(
            f"this needs the package {error.name}; in the checkout, run "
            'pip install "./client[plots]"',
            NOT_READY,
        ) from error

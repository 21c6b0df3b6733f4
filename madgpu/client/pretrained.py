"""Gets a Hugging Face model's files, from the hub or a folder, and stores them as a model."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psycopg
from psycopg import sql

from madgpu.client.names import table_identifier
from madgpu.client.session import Session, to_json
from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.common.options import parse_options
from madgpu.model.pretrained import description
from madgpu.model.pretrained.description import Pretrained
from madgpu.model.pretrained.folder import Folder, refused
from madgpu.model.pretrained.prompts import prompts_of

_PIECE_BYTES = 8 * 2**20
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_CACHED = re.compile(r"(?P<repository>.*/models--(?P<name>[^/]+))/snapshots/(?P<commit>\w{40})")


class _Origin(NamedTuple):
    name: str
    # A hash of the files stands in for it if it is not known.
    commit: str | None
    files: Collection[str]
    # Gives a file's path on this machine, after downloading it if need be.
    fetch: Callable[[str], Path]

    def read(self, name: str) -> bytes:
        path = self.fetch(name)
        description.require_size(name, path.stat().st_size)
        return path.read_bytes()


def _in_folder(folder: Path) -> _Origin:
    # In the hub's cache, a snapshot's files are links to a folder beside it.
    cached = _CACHED.fullmatch(folder.as_posix())

    def fetch(name: str) -> Path:
        path = (folder / name).resolve()
        if not path.is_relative_to(Path(cached["repository"]).parent if cached else folder):
            raise refused(f"its {name} is a link that leaves its folder", "copy the file there")
        return path

    paths = (*folder.glob("*"), *folder.glob("*/*"))
    files = {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
    if cached:
        return _Origin(cached["name"].replace("--", "/"), cached["commit"], files, fetch)
    return _Origin(str(folder), None, files, fetch)


def _on_hub(name: str, revision: str | None) -> _Origin:
    try:
        import huggingface_hub as hub
    except ImportError:
        raise MadgpuError(
            f"{name} is no folder, and downloading it needs the package huggingface_hub; in the "
            'checkout, run pip install ".[pretrained]", or "./client[pretrained]" for the light '
            "client",
            NOT_READY,
        ) from None

    def asking(function: Callable[..., Any], *arguments: str, revision: str | None) -> Any:
        try:
            return function(name, *arguments, revision=revision)
        except Exception as error:  # The hub's errors and its HTTP client's share no class.
            raise MadgpuError(
                f"{name} is no folder, and the Hugging Face hub did not give it "
                f"({' '.join(str(error).split())[:300]}); check the name, the network and HF_TOKEN"
            ) from error

    # All files come from one commit, even if the branch moves meanwhile.
    found = asking(hub.model_info, revision=revision)
    files = {each.rfilename for each in found.siblings or ()}
    return _Origin(
        name,
        found.sha,
        files,
        lambda file: Path(asking(hub.hf_hub_download, file, revision=found.sha)),
    )


def _origin(name_or_folder: str | os.PathLike[str], revision: str | None) -> _Origin:
    folder = Path(name_or_folder).expanduser()
    if name_or_folder and folder.is_dir():
        if revision is not None:
            raise MadgpuError(f'"revision" is for the hub, but {folder} is a folder; leave it out')
        return _in_folder(folder.resolve())
    if folder.exists() or not (
        isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name_or_folder)
    ):
        raise MadgpuError(
            f"{str(name_or_folder)!r} is neither a model's folder nor a name on the hub, such as "
            "sentence-transformers/all-MiniLM-L6-v2"
        )
    return _on_hub(name_or_folder, revision)


def _pieces(paths: Iterable[Path]) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(_PIECE_BYTES):
                yield piece


def _described(origin: _Origin, options: Mapping[str, Any]) -> tuple[Pretrained, list[Path]]:
    """Checks the model's settings before its weights are downloaded."""
    folder = Folder(origin.files, origin.read)
    kind = folder.check(options.get("task"))
    is_text_embedder = kind.task == "embedding" and not kind.reads_pictures
    if "prompts" in options and not is_text_embedder:
        raise MadgpuError('"prompts" is for a model that embeds texts; leave it out')
    prompts = options.get("prompts", {})
    if is_text_embedder and "prompts" not in options:
        card = origin.read("README.md") if "README.md" in origin.files else b""
        settings = folder.settings("config_sentence_transformers.json")
        prompts = prompts_of(settings, Path(origin.name).name, card.decode(errors="replace"))
    paths = {name: origin.fetch(name) for name in folder.files}
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    model = Pretrained(*kind, sizes, prompts, origin.name, "", tag=options.get("tag"))
    return Pretrained.from_json(model.to_json()), list(paths.values())


def _store(session: Session, name: str, origin: _Origin, options: Mapping[str, Any]) -> None:
    model, paths = _described(origin, options)
    revision, digest, checksum, count = secrets.token_hex(8), hashlib.sha256(), 0, 0
    with session.atomic():
        size, replace = model.weights_bytes, str(options.get("replace", False))
        (begun,) = session.call("_begin_import", model=name, size=size, replace=replace).rows
        (slot,) = begun["_begin_import"]
        # The server's own parameters leave a percent sign in the table's name alone.
        insert = sql.SQL(
            "INSERT INTO {} (madgpu_format, piece, revision, data) VALUES ($1, $2, $3, $4)"
        ).format(table_identifier(slot["table"]))
        with psycopg.RawCursor(session.connection) as cursor:
            for count, piece in enumerate(_pieces(paths), 1):
                digest.update(piece)
                checksum = zlib.crc32(piece, checksum)
                cursor.execute(insert, [slot["format"], count, revision, piece], prepare=False)
        model.revision = origin.commit or f"sha256:{digest.hexdigest()}"
        session.call(
            "_end_import",
            model=slot["table"],
            description=json.dumps(model.to_json()),
            revision=revision,
            pieces=count,
            checksum=checksum,
        )


def import_pretrained(
    session: Session, name: str, name_or_folder: str | os.PathLike[str], options: Mapping[str, Any]
) -> None:
    chosen = parse_options(to_json(options), description.IMPORT_RULES)
    try:
        _store(session, name, _origin(name_or_folder, chosen.get("revision")), chosen)
    except OSError as error:
        raise MadgpuError(f"cannot read the model's files: {error}") from error

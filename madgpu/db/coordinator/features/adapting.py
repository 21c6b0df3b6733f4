"""Has a worker complete the encoders of pictures, texts and sequences, ahead of the scan."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields

from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.transfers import in_pieces
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.model.architecture import readers
from madgpu.model.columns import INTEGERS
from madgpu.model.description import Json
from madgpu.model.encoders.encoding import Encoding, encoder_from, stored_form
from madgpu.model.encoders.pictures import WHITE, Pictures, Pixels
from madgpu.model.encoders.raw import Raw
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.encoders.texts import Tokens
from madgpu.model.names import quote
from madgpu.protocol import requests


async def _sample(source: Source, encoder: Raw) -> list[bytes]:
    """Distinct values, chosen by their hash: the same in any order and on any segments."""
    (most, most_bytes), value = encoder.sample, encoder.sql(source.read_by(encoder))
    hashed = (
        f"(SELECT pg_catalog.decode(pg_catalog.md5({value}), 'hex'), {value} FROM {source.sql})"
        " AS t(hash, value)"
    )
    # The hashes first, so that only the chosen values are ever sorted or sent between segments.
    found = await source.session.scan(
        "SELECT pg_catalog.encode(hash, 'hex') AS hash, bytes FROM (SELECT hash,"
        f" pg_catalog.max(pg_catalog.octet_length(value)) AS bytes FROM {hashed}"
        f" WHERE hash IS NOT NULL GROUP BY 1 ORDER BY 1 LIMIT {most}) AS first"
    )
    last, total = "", 0
    for row in sorted(found, key=lambda row: str(row["hash"])):
        if total < most_bytes:
            last, total = row["hash"], total + row["bytes"]
    values = await source.session.blobs(
        f"SELECT DISTINCT value FROM {hashed} WHERE hash <= pg_catalog.decode($1, 'hex')",
        last,
        settings=source.session.callers_path(),
    )
    return sorted(each for each in values if each is not None)


def assign(encoder: Raw, stored: Json) -> None:
    """In place, since the row loaders have it already."""
    adapted = encoder_from(stored)
    for each in fields(encoder):
        setattr(encoder, each.name, getattr(adapted, each.name))


@dataclass
class Adapter:
    source: Source
    encoding: Encoding
    # None if madgpu makes the network.
    architecture: Json | None
    image_size: list[int] | None
    scale: str | float

    def _readers(self, encoder: Raw, class_name: str) -> list[Json]:
        if not self.architecture:
            return []
        position = self.encoding.input_of(encoder, self.architecture)
        return readers.of_input(self.architecture, position, class_name)

    def _ids(self, encoder: Raw) -> int | None:
        whole = self.source.read_by(encoder).type.scalar_name in INTEGERS
        tables = self._readers(encoder, "Embedding") if whole or isinstance(encoder, Tokens) else []
        return min((each["input_dim"] for each in tables), default=None)

    def suit_network(self, encoder: Raw) -> Iterator[str]:
        """Settles what takes no look at the rows, and yields notices."""
        column, scale, ids = quote(encoder.column_name), self.scale, self._ids(encoder)
        if type(encoder) is Pictures and scale != "none":
            encoder.divisor = [WHITE if isinstance(scale, str) else scale]
        elif type(encoder) is Tokens and ids is None:
            yield f"column {column} becomes token ids, but the network has no Embedding for them"
        elif isinstance(encoder, Sequences) and ids is None:
            encoder.divisor = None if isinstance(scale, str) else [scale]
            if masks := self._readers(encoder, "Masking"):
                encoder.masked, encoder.padding = True, masks[0].get("mask_value", 0.0)
            elif self.architecture:
                yield (
                    f"short arrays in column {column} are padded with zeros, which the network "
                    "takes for steps; start it with a Masking layer"
                )

    def _declared(self, encoder: Raw) -> list[int | None] | None:
        if isinstance(encoder, Pixels):
            # An autoencoder, or a network that maps one picture to another.
            shapes = [
                each.shape or [] for each in self.encoding.features if isinstance(each, Pictures)
            ]
            same = any(each.column_name == encoder.name for each in self.encoding.features)
            return [*shapes[0][:2], shapes[0][2] if same else None] if shapes else None
        return self.encoding.declared_for(encoder, self.architecture) if self.architecture else None

    async def adapted(self, group: WorkerGroup, worker: int, encoder: Raw) -> Json:
        sample, ids = await _sample(self.source, encoder), self._ids(encoder)
        request = requests.Adapt(
            stored_form(encoder),
            list(map(len, sample)),
            own_network=not self.architecture,
            declared=self._declared(encoder),
            ids=ids,
            image_size=self.image_size,
            standardizes=self.scale in ("standard", "robust") and ids is None,
        )
        first = await group.ask_one(worker, request, in_pieces(b"".join(sample)))
        stored: Json = json.loads(b"".join([each async for each in group.download(worker, first)]))
        return stored

"""Before the scan, has a worker complete the encoders of pictures, texts and sequences."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass, fields

from madgpu.db.coordinator.jobs.transfers import in_pieces
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.sources.source import Source
from madgpu.model.architecture import readers
from madgpu.model.description import Json
from madgpu.model.encoders.raw import FirstLayers, Raw
from madgpu.model.encoding import Encoding, encoder_from, stored_form
from madgpu.worker.workloads.keras.messages.datasets import Adapt


async def _sample(source: Source, encoder: Raw) -> list[bytes]:
    """Returns a sample of the column's distinct values.

    They are chosen by their hash, so the sample does not depend on the order of the rows or on how
    they are spread over the segments.
    """
    (most, most_bytes), value = encoder.sample, encoder.sql(source.read_by(encoder))
    hashed = (
        f"(SELECT pg_catalog.decode(pg_catalog.md5({value}), 'hex'), {value} FROM {source.sql})"
        " AS t(hash, value)"
    )
    # The hashes are chosen first, so that only the chosen values are ever sorted or sent between
    # segments.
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
    """Copies the stored fields into the encoder in place, because row loaders already hold it."""
    adapted = encoder_from(stored)
    for each in fields(encoder):
        setattr(encoder, each.name, getattr(adapted, each.name))


@dataclass
class Adapter:
    source: Source
    encoding: Encoding
    # The user's network, or None if madgpu makes the network.
    architecture: Json | None
    image_size: list[int] | None
    scale: str | float

    def _readers(self, encoder: Raw, class_name: str) -> list[Json]:
        if not self.architecture:
            return []
        position = self.encoding.input_of(encoder, self.architecture)
        return readers.of_input(self.architecture, position, class_name)

    def _ids(self, encoder: Raw) -> int | None:
        may_be_ids = encoder.may_give_ids(self.source.read_by(encoder))
        tables = self._readers(encoder, "Embedding") if may_be_ids else []
        return min((each["input_dim"] for each in tables), default=None)

    def suit_network(self, encoder: Raw) -> list[str]:
        """Makes the encoder's choices that do not depend on the rows, and returns notices."""
        masks = self._readers(encoder, "Masking")
        mask_value = masks[0].get("mask_value", 0.0) if masks else None
        layers = FirstLayers(self._ids(encoder), mask_value, bool(self.architecture))
        return encoder.suit_network(layers, self.scale)

    def _declared(self, encoder: Raw) -> list[int | None] | None:
        if any(encoder is label for label in self.encoding.labels):
            # A label is a picture in an autoencoder, or in a network that maps one picture to
            # another.
            shapes = [
                each.shape or [] for each in self.encoding.features if each.choice == encoder.choice
            ]
            same = any(each.column_name == encoder.name for each in self.encoding.features)
            return [*shapes[0][:2], shapes[0][2] if same else None] if shapes else None
        return self.encoding.declared_for(encoder, self.architecture) if self.architecture else None

    async def adapted(self, group: WorkerGroup, worker: int, encoder: Raw) -> Json:
        sample, ids = await _sample(self.source, encoder), self._ids(encoder)
        request = Adapt(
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
        if warning := stored.pop("warning"):
            self.source.session.warning(warning)
        assign(adapted := copy.copy(encoder), stored)
        if notice := adapted.adaptation_notice():
            self.source.session.notice(notice)
        return stored

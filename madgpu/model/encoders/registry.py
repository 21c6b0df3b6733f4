"""Every kind of column. To add one, write a subclass of `Encoder` and list it here."""

from __future__ import annotations

from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.frequent import EmbeddedCategories, FrequentCategories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.pictures import Pictures, Pixels
from madgpu.model.encoders.presence import Presence
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.encoders.tags import Tags
from madgpu.model.encoders.texts import Terms, Tokens
from madgpu.model.encoders.times import Times
from madgpu.model.encoders.trends import TrendingTimes

# If several classes would take a column, the first one gets it.
ENCODERS: tuple[type[Encoder], ...] = (
    Numbers,
    Quantities,
    Categories,
    FrequentCategories,
    Tags,
    EmbeddedCategories,
    Times,
    TrendingTimes,
    Tokens,
    Terms,
    Pictures,
    Pixels,
    Sequences,
    Presence,
)

# The encoder classes, by the name under which a model stores them.
KINDS = {each.kind: each for each in ENCODERS}
# This choice has no encoder. It splits a JSON column into its keys, which each get one.
KEYS = "keys"
# What the option `encode` accepts for a column, and for a key of a JSON column.
CHOICES = (*dict.fromkeys(each.choice for each in ENCODERS), KEYS)
CHOICES_FOR_KEYS = tuple(dict.fromkeys(each.choice for each in ENCODERS if each.reads_keys))

"""The prefixes that an embedder expects in front of a query and of a document."""

from __future__ import annotations

import re
from collections.abc import Mapping

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.options import shown
from madgpu.model.description import Json

_DOCUMENT_NAMES = ("document", "passage", "corpus")
# These families need prefixes, but say so only in their model cards. Each is known by its name.
_UNDECLARED = {
    r"(?<![a-z0-9])e5[-_](small|base|large)(?!.*instruct)": ("query: ", "passage: "),
    r"nomic[-_]embed[-_]text": ("search_query: ", "search_document: "),
}


def prompts_of(settings: Json, name: str, card: str) -> dict[str, str]:
    """`settings` is config_sentence_transformers.json, and `card` is the model's README."""
    declared = settings.get("prompts")
    listed = declared.items() if isinstance(declared, dict) else ()
    if prompts := {key: text for key, text in listed if text}:
        if default := prompts.get(str(settings.get("default_prompt_name"))):
            prompts.setdefault("query", default)
            if not prompts.keys() & _DOCUMENT_NAMES:
                prompts["document"] = default
        return prompts
    for pattern, (query, document) in _UNDECLARED.items():
        if re.search(pattern, name.lower()) or (f'"{query}"' in card and f'"{document}"' in card):
            return {"query": query, "document": document}
    return {}


def prefix_for(prompts: Mapping[str, str], name: str | None) -> str:
    """Returns a prompt's text. Every model has "query" and "document", which may be empty."""
    if not name or name in prompts:
        return prompts[name] if name else ""
    if name in _DOCUMENT_NAMES:
        return next((prompts[each] for each in _DOCUMENT_NAMES if each in prompts), "")
    if name != "query":
        known = ["query", "document", *prompts]
        raise MadgpuError(f"the model has no prompt called {shown(name)}{suggestion(name, known)}")
    return ""

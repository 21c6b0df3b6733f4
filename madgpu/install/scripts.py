"""The extension's scripts and control file, made from the sources in `sql/`."""

from __future__ import annotations

from pathlib import Path

from madgpu.common import version

# Each of these gets a script that updates it to the present version.
EARLIER_VERSIONS = ("0.1.0", "0.2.0")
# A release that changes only Python keeps this version, and needs no ALTER EXTENSION.
VERSION = version.VERSION.rpartition(".")[0] + ".0"


def _sources() -> Path:
    package = Path(__file__).resolve().parents[1]
    return package / "sql" if (package / "sql").is_dir() else package.parent / "sql"


def extension_files() -> dict[str, str]:
    """The text of each file, by file name.

    The control file comes last, so that the server never offers a version without its script.
    """
    sources = _sources()

    def read(path: Path) -> str:
        return path.read_text(encoding="utf-8").replace("@VERSION@", VERSION)

    script = "\n".join(map(read, sorted(sources.glob("*.sql"))))
    script = script.replace("@LOAD@\n", read(sources / "load.py"))
    versions = [VERSION, *(f"{earlier}--{VERSION}" for earlier in EARLIER_VERSIONS)]
    files = {f"madgpu--{each}.sql": script for each in versions}
    return {**files, "madgpu.control": read(sources / "madgpu.control")}

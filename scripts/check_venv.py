"""Exit with 0 if this interpreter runs this checkout, with its requirements and the given extras.

Any other outcome, a failed import included, means that there is something to install.
"""

import sys
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

import madgpu

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

checkout = Path(__file__).resolve().parent.parent
project = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]
wanted = list(project["dependencies"])
for extra in filter(None, sys.argv[1].split(",")):
    wanted += project["optional-dependencies"][extra]

if Path(madgpu.__file__).resolve().parent.parent != checkout:
    sys.exit(f"madgpu comes from {madgpu.__file__}")
for requirement in map(Requirement, wanted):
    applies = requirement.marker is None or requirement.marker.evaluate()
    if applies and not requirement.specifier.contains(version(requirement.name), prereleases=True):
        sys.exit(f"{requirement} is not satisfied")

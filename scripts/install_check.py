"""`make install-check`: resolves each documented installation with pip and with uv.

It installs nothing. It fails if the chosen versions would not run on a T4, an H100 and a Blackwell
card, or would not work together.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).resolve().parent.parent
# The arguments of each `pip install` in the README, the docs and the Docker files.
INSTALLATIONS = [
    ".",
    ".[cuda]",
    ".[jax]",
    ".[jax] jax[cuda12]",
    ".[jax-cuda]",
    ".[torch]",
    ".[pretrained]",
    ".[cuda,pretrained]",
    ".[cuda,torch]",
    ".[cuda,jax-cuda]",
    ".[jax-cuda,torch]",
]
# The releases that have code for all three cards.
SUPPORTED = {
    "tensorflow": ">=2.22",
    "torch": ">=2.8",
    "jax-cuda12-plugin": ">=0.6",
    "nvidia-cublas-cu12": ">=12.8",
    "nvidia-cuda-nvcc-cu12": ">=12.8",
    "nvidia-cudnn-cu12": ">=9.10",
}
SHOWN = [*SUPPORTED, "nvidia-cudnn-cu13", "keras"]


def output_of(*command, given=None):
    done = subprocess.run(
        [sys.executable, "-m", *command], input=given, cwd=CHECKOUT, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout


def by_pip(requirements, python):
    with tempfile.TemporaryDirectory(prefix="madgpu-") as directory:
        report = Path(directory, "report.json")
        options = ["--dry-run", "--ignore-installed", "--use-feature=fast-deps"]
        output_of(
            "pip", f"--python={python}", "install", *options, f"--report={report}", *requirements
        )
        chosen = [each["metadata"] for each in json.loads(report.read_text())["install"]]
    return {canonicalize_name(each["name"]): each["version"] for each in chosen}


def by_uv(requirements, python):
    options = ["--system-certs", f"--python={python}", "--no-header", "--no-annotate"]
    pins = output_of("uv", "pip", "compile", *options, "-", given="\n".join(requirements))
    return dict(re.findall(r"^(\S+)==(\S+)", pins, re.MULTILINE))


def faults(installation, versions):
    for name, supported in SUPPORTED.items():
        if name in versions and versions[name] not in SpecifierSet(supported):
            yield f"{name} must be {supported}"
    if {"nvidia-cudnn-cu12", "nvidia-cudnn-cu13"} <= versions.keys():
        yield "cuDNN for CUDA 12 and for CUDA 13 would be installed over each other"
    if "cuda" in installation and "nvidia-cudnn-cu12" not in versions:
        yield "cuDNN is missing"
    if re.search(r"jax.cuda", installation) and "jax-cuda12-plugin" not in versions:
        yield "JAX has no plug-in for the GPU"
    if "torch" in installation and "+cpu" in versions["torch"]:
        yield "PyTorch is a build for the CPU"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter to resolve for")
    python, failed = parser.parse_args().python, False
    for installation in INSTALLATIONS:
        for tool, resolve in (("pip", by_pip), ("uv", by_uv)):
            try:
                versions = resolve(installation.split(), python)
                found = list(faults(installation, versions))
            except RuntimeError as error:
                versions, found = {}, [str(error)]
            shown = ", ".join(f"{name} {versions[name]}" for name in SHOWN if name in versions)
            print("FAIL" if found else "ok  ", tool, f"{installation}: {shown}", flush=True)
            for fault in found:
                print(f"     {fault}")
            failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

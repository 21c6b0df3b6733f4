"""Installs another copy of madgpu on every host, beside the one that the tests use."""

import contextlib
import io
import tarfile
import uuid
from pathlib import Path

from tests.helpers import paths

# Gives a host the package, with an interpreter and a record of its own.
_UNPACK = """
import io, subprocess, tarfile
place = installation()
if not os.path.exists(root):
    tarfile.open(fileobj=io.BytesIO(bytes.fromhex(archive))).extractall(root)
    def python(program, code):
        return subprocess.check_output([program, '-I', '-c', code], text=True, env={}).strip()
    python(place.python, f'import venv; venv.create("{root}/env", symlinks=True)')
    own = root + '/env/bin/python'
    libraries = python(own, 'import site; print(site.getsitepackages()[0])')
    with open(libraries + '/a.pth', 'w') as file:
        print(root, file=file)
        if only is None:
            print(python(place.python, 'import sys; print(*sys.path, sep=chr(10))'), file=file)
    for name in only or ():
        found = python(place.python, f'import {name}; print({name}.__file__)')
        os.symlink(found, f'{libraries}/{name}.py')
    with open(root + '/madgpu.json', 'w') as file:
        directories = {'run_dir': place.run_dir, 'cache_dir': place.cache_dir}
        json.dump({'python': own, 'package_dir': root + '/madgpu', **directories}, file)
"""
EXTENSION_DIR = """
import ctypes
server, share = ctypes.CDLL(None), ctypes.create_string_buffer(4096)
server.get_share_path(server.my_exec_path, share)
result = share.value.decode() + '/extension'
"""


def changed_package(path, change, added):
    """An archive of this checkout, with one file's text changed and other files or folders added.

    `added` has the source of each of those by its path in the archive.
    """

    def keep(member):
        return None if "__pycache__" in member.name else member

    changed, text = tarfile.TarInfo(path), change((paths.ROOT / path).read_text()).encode()
    changed.size, packed = len(text), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, source in {"madgpu": "madgpu", "sql": "sql", **added}.items():
            archive.add(paths.ROOT / source, name, filter=keep)
        archive.addfile(changed, io.BytesIO(text))
    return packed.getvalue()


def _script(archive, version, record):
    """The archive's extension script, made to load the package that `record` names."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        texts = {
            each.name: files.extractfile(each).read().decode()
            for each in files
            if each.name.startswith("sql/") and each.isfile()
        }
    script = "\n".join(texts[name] for name in sorted(texts) if name.endswith(".sql"))
    if version == "0.1.0":
        return script.replace("@INSTALLATION_HEX@", record.encode().hex())
    own_record = 'os.path.join(os.fsdecode(share.value), "extension", "madgpu.json")'
    loader = texts["sql/load.py"].replace(own_record, repr(record))
    assert record in loader
    return script.replace("@LOAD@\n", loader).replace("@VERSION@", version)


@contextlib.contextmanager
def installed(db, private_server, archive, version, only=None):
    """Offers the archive's `madgpu` and `sql` as that version of the extension.

    Its workers have the tests' libraries or, with `only`, just those modules.
    """
    root = f"/tmp/madgpu-second-{uuid.uuid4().hex[:8]}"
    script = _script(archive, version, f"{root}/madgpu.json")
    path = f"{db.probe_coordinator(EXTENSION_DIR)}/madgpu--{version}.sql"
    # One at a time, since a host may have several segments.
    for content in db.backend_pids():
        db.run_on(content, f"root, archive, only = {(root, archive.hex(), only)!r}{_UNPACK}")
    if private_server:
        Path(path).write_text(script)
    else:
        db.probe(f"open({path!r}, 'wb').write(bytes.fromhex({script.encode().hex()!r}))")
    yield
    db.probe(f"import shutil; shutil.rmtree({root!r}, ignore_errors=True)")

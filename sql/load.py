# This code starts each PL/Python function that may be the first to run in a process. It must parse
# on any Python 3, and must run no query: see madgpu/db/runtime/call.py.
if "madgpu" not in GD:

    def load():
        import os
        import sys

        host = os.uname().nodename
        if sys.version_info < (3, 9):
            plpy.error(
                "madgpu needs Python 3.9 or later, but PL/Python on host %s runs %s; install a "
                "plpython3u that is built for a newer one" % (host, sys.version.split()[0])
            )
        # On Greenplum 6 any user can choose PYTHONPATH, through plpython3.python_path.
        chosen = os.environ.get("PYTHONPATH", "")
        untrusted = [os.path.abspath(entry) for entry in chosen.split(os.pathsep) if chosen]
        path, library = sys.path[:], sys.base_prefix + "/lib"
        sys.path[:] = [e for e in path if e not in untrusted or e.startswith(library)]
        try:
            # Until ctypes is loaded, a cancel on Greenplum can interrupt an import and leave these
            # modules half imported. So discard what an interrupted attempt left behind.
            for module in GD.get("madgpu is importing", ()):
                sys.modules.pop(module, None)
            needed = {"ctypes", "ctypes._endian", "struct", "types"}
            GD["madgpu is importing"] = needed.difference(sys.modules)
            import ctypes

            server = ctypes.CDLL(None)
            if hasattr(server, "PLy_enter_python_intepreter"):
                # See python_interruptible in madgpu/db/runtime/process.py.
                ctypes.c_bool.in_dll(server, "PLy_enter_python_intepreter").value = False
            del GD["madgpu is importing"]
            import importlib.util
            import json

            # Ask the running server for its directory, so that after pg_upgrade it finds its own
            # record.
            share = ctypes.create_string_buffer(4096)
            server.get_share_path(server.my_exec_path, share)
            record = os.path.join(os.fsdecode(share.value), "extension", "madgpu.json")
            with open(record) as file:
                package = json.load(file)["package_dir"]
            for module in [name for name in sys.modules if name.partition(".")[0] == "madgpu"]:
                del sys.modules[module]
            spec = importlib.util.spec_from_file_location("madgpu", package + "/__init__.py")
            sys.modules["madgpu"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["madgpu"])
            return importlib.import_module("madgpu.db.entry").Extension(plpy, record)
        except OSError as error:
            plpy.error(
                "host %s cannot load madgpu (%s); run madgpu install there, from an environment "
                "that the server's user can read" % (host, error)
            )
        finally:
            sys.path[:] = path

    GD["madgpu"] = load()

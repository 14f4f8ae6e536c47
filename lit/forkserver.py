"""Runs modules as `python -m` would, in forks of one process that has done their slow imports.

    python forkserver.py                          serves, on the listening socket that is its standard input
    python forkserver.py SOCKET MODULE ARGS...    runs a module there, with this process's streams

Importing NumPy and xDSL takes `kopt` several times as long as a test's passes do. A variable that a
RUN line sets comes too late for those imports: use `%python -m` there.
"""

import marshal
import os
import socket
import sys

STREAMS = (0, 1, 2)


def request(address, *command):
    """The exit status of a module's run."""
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], STREAMS)
        server.sendall(marshal.dumps((command, os.getcwd(), dict(os.environ))))
        server.shutdown(socket.SHUT_WR)
        status = server.recv(1)
    return status[0] if status else f"{command[0]} crashed"


def serve():
    import contextlib
    import gc
    import importlib
    import signal

    for name in ("kerngrad.lowering.targets", "filecheck.main"):
        with contextlib.suppress(Exception):  # The run that needs it will show why.
            importlib.import_module(name)
    gc.freeze()
    listener = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    client.sendall(bytes([run(client)]))
                finally:
                    os._exit(0)


def run(client):
    """Take on a client's streams, folder and environment, run its module, and give the exit status."""
    import runpy
    import traceback

    for given, own in zip(socket.recv_fds(client, 1, len(STREAMS))[1], STREAMS, strict=True):
        os.dup2(given, own)
        os.close(given)
    # Python's objects for the old streams remember whether those could seek.
    sys.stdin, sys.stdout, sys.stderr = (
        os.fdopen(own, mode, encoding="utf-8", errors=old.errors, closefd=False)
        for own, mode, old in zip(STREAMS, "rww", (sys.stdin, sys.stdout, sys.stderr), strict=True)
    )
    (module, *arguments), folder, environment = marshal.loads(client.makefile("rb").read())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    status = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        status = exit.code or 0
    except Exception:
        status = traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    sys.exit(request(*sys.argv[1:]) if sys.argv[1:] else serve())

"""A substitute for the `python` executable whose processes start with torch imported, which saves 6 s each.

The executable is a proxy. It sends its arguments, environment, working directory and descriptors to a server that has
imported `PRELOADED_MODULES`. The server forks a process that runs the command in a session of its own, joins its
threads and calls its exit handlers. The proxy forwards signals to that process and exits as it does. If the proxy is
killed, so is the process group. `sys.executable` is the proxy there too, so ranks and spawned workers start warm.
"""

import atexit
import fcntl
import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
from contextlib import contextmanager, suppress
lazy import gc
lazy import runpy
lazy import shlex
lazy import subprocess
lazy import tempfile
lazy import types
lazy from pathlib import Path

# Neither ocldata nor Lightning, whose imports depend on the environment and on each other.
PRELOADED_MODULES = ("torch", "torchvision", "torchmetrics", "torch.utils.tensorboard", "numba", "hydra", "s3fs")
FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
MAX_DESCRIPTOR_COUNT = 250
SERVER_CODE = f"import runpy; runpy.run_path({__file__!r})['serve']()"


@contextmanager
def start_server():
    """Yield the path of the executable."""
    with tempfile.TemporaryDirectory() as directory:
        executable = Path(directory, "python")
        proxy_command = shlex.join([sys.executable, "-I", "-S", __file__, directory])
        executable.write_text(f'#!/bin/sh\nexec {proxy_command} "$@"\n')
        executable.chmod(0o700)
        with socket.create_server(f"{directory}/socket", family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                [sys.executable, "-u", "-c", SERVER_CODE, executable],
                stdin=listener,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
        with server:  # Closes the pipe, which ends the server. So does the death of this process.
            try:
                yield str(executable)
            finally:
                server.terminate()  # A forked worker may hold the pipe open.


def run_proxy(directory, arguments):
    while arguments and arguments[0] in ("-u", "-B"):
        del arguments[0]
    if arguments[:2] == ["-m", "submitit.local._local"]:  # The process id that its parent sees is the job id.
        os.execv(sys.executable, [sys.executable, *arguments])
    descriptors = []
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):  # The descriptor of the listing itself is closed by now.
            os.fstat(descriptor)
            descriptors.append(descriptor)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"{directory}/socket")
    socket.send_fds(connection, [b"\n"], descriptors)
    request = [arguments, dict(os.environ), os.getcwd(), descriptors]  # noqa: PTH109
    connection.sendall(f"{json.dumps(request)}\n".encode())
    replies = connection.makefile()
    pid = int(replies.readline())
    for number in FORWARDED_SIGNALS:
        signal.signal(number, lambda number, _: send_signal(os.kill, pid, number))
    for descriptor in descriptors:
        os.close(descriptor)
    exit_immediately(int(replies.readline()))


def exit_immediately(exit_code):
    """A negative `exit_code` is a signal."""
    if exit_code < 0:
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.raise_signal(-exit_code)
    os._exit(exit_code)


def send_signal(kill, pid, number):
    with suppress(ProcessLookupError):
        kill(pid, number)


def serve():
    def exit_without_finalization():
        """The last exit handler. Deallocating the preloaded modules would copy all their pages."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(ValueError):  # It is closed.
                stream.flush()
        exit_immediately(exit_code)

    exit_code = 1
    atexit.register(exit_without_finalization)
    del sys.path[0]
    gc.disable()
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    sys.modules["numba"].njit("void()")(lambda: None)  # Loads numba's compiler, which a cached kernel needs too.
    gc.freeze()
    gc.enable()
    connection = accept_and_fork()
    _, received_descriptors, _, _ = socket.recv_fds(connection, 1, MAX_DESCRIPTOR_COUNT)
    with connection.makefile() as file:
        arguments, environment, directory, descriptors = json.loads(file.readline())
    if pid := os.fork():
        for descriptor in received_descriptors:
            os.close(descriptor)
        supervise_process(pid, connection)
    os.setsid()
    connection.sendall(b"%d\n" % os.getpid())
    connection.close()
    install_descriptors(received_descriptors, descriptors)
    reset_interpreter(environment, directory)
    try:
        run_arguments(arguments)
        exit_code = 0
    except SystemExit as error:
        exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    except KeyboardInterrupt:
        exit_code = -signal.SIGINT
        raise


def accept_and_fork():
    """Return a connection in each forked process. The server itself exits when its output pipe is closed."""
    listener, poller = socket.socket(fileno=os.dup(0)), select.poll()
    poller.register(listener, select.POLLIN)
    poller.register(1, 0)
    while 1 not in dict(events := poller.poll(200)):
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        if events:
            connection, _ = listener.accept()
            if not os.fork():
                listener.close()
                return connection
            connection.close()
    os._exit(0)


def supervise_process(pid, connection):
    def kill_when_disconnected():
        with suppress(ConnectionError):
            connection.recv(1)
        if not has_exited.is_set():
            send_signal(os.killpg, pid, signal.SIGKILL)

    has_exited = threading.Event()
    threading.Thread(target=kill_when_disconnected).start()
    _, status = os.waitpid(pid, 0)
    has_exited.set()
    with suppress(ConnectionError):
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def install_descriptors(sources, targets):
    """Go through copies above all `targets`, since a source may have the number of another's target."""
    copies = [fcntl.fcntl(source, fcntl.F_DUPFD, max(targets) + 1) for source in sources]
    for source in sources:
        os.close(source)
    for copy, target in zip(copies, targets, strict=True):
        os.dup2(copy, target)
        os.close(copy)


def reset_interpreter(environment, directory):
    """Set what a new interpreter derives from its environment, and what differs between any two of them."""
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.path[:0] = [directory, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    importlib.invalidate_caches()
    sys.executable, tempfile.tempdir = sys.argv[1], None
    importlib.import_module("multiprocessing").set_executable(sys.executable)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch = sys.modules["torch"]
    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS", 1)))
    torch.seed()
    sys.modules["numpy"].random.seed()


def run_arguments(arguments):
    sys.orig_argv = [sys.executable, *arguments]
    match arguments:
        case ["-m", name, *rest]:
            sys.argv = ["-m", *rest]
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv, sys.modules["__main__"] = ["-c", *rest], types.ModuleType("__main__")
            exec(code, vars(sys.modules["__main__"]))
        case [path, *_]:
            sys.argv, sys.path[0] = arguments, str(Path(path).resolve().parent)
            runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    run_proxy(sys.argv[1], sys.argv[2:])

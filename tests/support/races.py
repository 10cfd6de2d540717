"""A writer in a process of its own, which is held at one of its requests, and then let go or killed."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import ExitStack, contextmanager
from itertools import count

import dist_gnn
from tests.support.stores import failing_proxy

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])
_FILE_EVENTS = {"open", "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "os.listdir"}


def _write(write, place, number, pipe, environment):
    """On a disk, the process holds itself just before its `number`-th call that names the folder."""
    os.environ.update(environment)
    numbers = count()

    def watch(event, arguments):
        if event in _FILE_EVENTS and place in str(arguments[0]) and next(numbers) == number:
            pipe.send("held")
            pipe.recv()

    if "://" not in place:
        sys.addaudithook(watch)
    try:
        write(place)
        pipe.send("acknowledged")
    except dist_gnn.UserError as error:
        pipe.send(str(error))


class HeldWriter:
    def __init__(self, write, place, number, is_held):
        self._pipe, self._its_end = _CONTEXT.Pipe()
        self._is_local = "://" not in place
        self._process = _CONTEXT.Process(
            target=_write, args=(write, place, number, self._its_end, dict(os.environ))
        )
        self._process.start()
        while not self._pipe.poll(0.002) and not is_held.is_set():
            assert self._process.is_alive() or self._pipe.poll(), "the writer crashed"
        self.is_held = is_held.is_set() or self._pipe.recv() == "held"

    def kill(self):
        self._process.kill()
        self._process.join()

    def outcome(self):
        """ "acknowledged", or its error. None if it was killed."""
        if self._process.exitcode == -signal.SIGKILL:
            return None
        if self._is_local:
            self._pipe.send("go on")
        self._process.join(60)
        assert self._process.exitcode == 0
        return self._pipe.recv()


class Stage:
    """A folder on a disk, or on S3 behind a proxy that holds one request back."""

    def __init__(self, uri_of, stack):
        self.place = uri_of
        self._held_place = uri_of
        self._stack = stack
        if "://" in uri_of(""):
            self._held_place = stack.enter_context(failing_proxy(uri_of, self._gate, landed=self._landed))

    def _gate(self, method, path):
        if next(self._numbers) == self._number:
            self._held_thread = threading.current_thread()
            self._is_held.set()
            self._may_go.wait(120)

    def _landed(self):
        if self._is_held.is_set() and threading.current_thread() is self._held_thread:
            self._has_landed.set()

    def hold(self, write, name, number):
        self._numbers, self._number = count(), number
        self._is_held, self._may_go, self._has_landed = (threading.Event() for _ in range(3))
        writer = HeldWriter(write, self._held_place(name), number, self._is_held)
        self._stack.callback(writer.kill)
        return writer

    def release(self):
        """The held request reaches the store, even if its sender is dead by now."""
        self._may_go.set()
        assert not self._is_held.is_set() or self._has_landed.wait(60)


@contextmanager
def stage_on(uri_of):
    with ExitStack() as stack:
        yield Stage(uri_of, stack)

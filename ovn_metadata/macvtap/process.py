"""Runs a guest's process, and sees to it that its NICs go when it does."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence

from ovn_metadata.errors import InputError

_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
RELAYED = {*_FROM_KEYBOARD, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Turn a signal that would end us into an exception, so that what is half made is removed."""

    def leave(number: int, _frame: object) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)  # a second one must not stop the removal
        raise SystemExit(128 + number)

    # What is ignored, as under nohup, stays so for us and for the guest.
    before = {
        number: signal.signal(number, leave)
        for number in RELAYED
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run(command: Sequence[str], descriptors: Sequence[int]) -> int:
    """Hand `descriptors` to `command`, relay signals, and return its status as a shell would.

    The signals stay blocked afterwards, for the caller has only to clean up and exit.
    """
    awaited = {*RELAYED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the status would be lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    try:
        # What we inherited stays open too: the command may name those descriptors.
        guest = subprocess.Popen(
            command,
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
        )
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from error
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    while (status := guest.poll()) is None:
        received = signal.sigwaitinfo(awaited)
        # A terminal sends these to the guest too, and QEMU must not get them twice.
        is_typed = received.si_code == _SI_KERNEL and received.si_signo in _FROM_KEYBOARD
        if received.si_signo != signal.SIGCHLD and not is_typed:
            guest.send_signal(received.si_signo)
    return status if status >= 0 else 128 - status


def start_reaper(remove: Callable[[], object], dismissal: contextlib.ExitStack) -> int:
    """Return a descriptor, and start a process that calls `remove` once nobody has that open.

    We and the guest hold it. So the NICs go even if we are killed, or the guest detaches.
    """
    watched, token = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            os.chdir("/")
            signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {watched, null}:
                os.dup2(null, descriptor)  # not closed, for Python objects still own these numbers
            os.read(watched, 1)
            remove()
        finally:
            os._exit(0)
    os.close(watched)
    dismissal.callback(os.waitpid, pid, 0)
    dismissal.callback(os.kill, pid, signal.SIGKILL)
    return token

"""The worker's loop: take a job, do it, reply, and end at the first failure."""

import faulthandler
import io
import os
import socket
import sys
from contextlib import suppress

import msgspec

from convoyfl.linux import processes, tuning
from convoyfl.protocol import jobs
from convoyfl.protocol.jobs import Job, Reply, Setup
from convoyfl.protocol.messages import heartbeat_period
from convoyfl.worker.pulse import Pulse
from convoyfl.worker.reporting import failure_from
from convoyfl.worker.role import Role

_decode_job = msgspec.msgpack.Decoder(Job).decode


class Channel:
    """The worker's end of the socket to its supervisor."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._reader = self._socket.makefile("rb")
        self._pid = os.getpid()

    def receive(self) -> Job | None:
        """Wait for the next job. None if the supervisor has closed its end."""
        tuning.start_batch()  # so that waking us does not preempt the node
        try:
            header = self._reader.read(jobs.FRAME.size)
        except ConnectionError:
            return None
        finally:
            tuning.end_batch()
        if not header:
            return None
        (length,) = jobs.FRAME.unpack(header)
        return _decode_job(self._reader.read(length))

    def send(self, reply: Reply) -> None:
        """What the steps printed goes first."""
        for stream in (sys.__stdout__, sys.__stderr__):
            with suppress(ValueError, OSError, AttributeError):  # a step may have closed it
                stream.flush()  # type: ignore[union-attr]
        if os.getpid() != self._pid:  # a step forked, and its child ran on into our code
            os._exit(0)
        self._socket.sendall(jobs.framed(reply))


def serve(channel_descriptor: int, pulse_descriptor: int, stack_descriptor: int) -> None:
    """The whole life of a worker. `node.supervisor.launch` says what the descriptors are."""
    _prepare_process(stack_descriptor)
    channel = Channel(channel_descriptor)
    pulse = Pulse(pulse_descriptor)
    setup = channel.receive()
    if not isinstance(setup, Setup):
        return
    pulse.start(heartbeat_period(setup.experiment.rules.lost_after))
    try:
        role = _role_for(setup, pulse)
        channel.send(role.ready())
        while job := channel.receive():
            reply = role.do(job)
            pulse.enter(None)
            if isinstance(reply, jobs.StepDone | jobs.TaskDone):
                reply.notices = list(role.news(reply.own))
            channel.send(reply)
    except BaseException as error:
        channel.send(failure_from(error, setup, pulse.step))


def _role_for(setup: Setup, pulse: Pulse) -> Role:
    """Each is imported only here, so that a site does not wait for all that reads joins."""
    if setup.site:
        from convoyfl.worker.collaborator import CollaboratorRole

        return CollaboratorRole(setup, pulse)
    from convoyfl.worker.aggregator import AggregatorRole

    return AggregatorRole(setup, pulse)


def _prepare_process(stack_descriptor: int) -> None:
    del sys.argv[1:]  # the flow's top level may parse them
    faulthandler.enable(stack_descriptor)
    faulthandler.register(processes.stack_signal(), stack_descriptor)
    # A core file would put private data wherever the system keeps those.
    processes.forbid_core_files()
    tuning.allow_many_files()
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)

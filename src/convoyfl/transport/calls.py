"""The Director's calls, who may make them, and how errors cross."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
import msgspec

from convoyfl import limits
from convoyfl.errors import ConvoyError, NameInUse, StorageError, UnknownRun, Unreachable
from convoyfl.protocol import events
from convoyfl.protocol import messages as m
from convoyfl.protocol import reports as r

SERVICE = "convoyfl.Director"

# The roles, as certificates name them, that may make a call.
SITE = ("envoy",)
USER = ("user", "admin")
INVITED = ("invited",)

_KEEPALIVE_MS = 10_000

# Both ends take their keepalive from here, or the server would drop clients for pinging.
_SHARED_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # An idle connection keeps a buffer as large as its last read, which could else be megabytes.
    ("grpc.experimental.tcp_max_read_buffer_size", 256 * limits.KIB),
]
CLIENT_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    # A ping queues behind bulk bytes on a slow link. Our own heartbeats are what notices silence.
    ("grpc.keepalive_timeout_ms", 600_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
    ("grpc.use_local_subchannel_pool", 1),  # each channel is a connection of its own
    ("grpc.enable_retries", 0),
]
SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", _KEEPALIVE_MS // 2),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 300_000),  # frees what clients that vanished leave behind
    ("grpc.keepalive_timeout_ms", 600_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
    # gRPC's own estimate takes a busy Director for a long link, and lets 50 MB of an upload pile
    # up. This window carries 160 MB/s over a round trip of 100 ms; TCP's default carries 40.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", limits.UPLOAD_WINDOW_BYTES),
    ("grpc.http2.max_frame_size", 2 * limits.MIB),
    ("grpc.so_reuseport", 0),  # or a second Director would silently share the port
    # A thousand Envoys reconnect at once after a restart.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
]

# The status under which each exception crosses. The first match decides, in both directions.
ERRORS: list[tuple[type[Exception], grpc.StatusCode]] = [
    (PermissionError, grpc.StatusCode.PERMISSION_DENIED),
    (UnknownRun, grpc.StatusCode.NOT_FOUND),
    (NameInUse, grpc.StatusCode.ALREADY_EXISTS),
    (StorageError, grpc.StatusCode.DATA_LOSS),
    (Unreachable, grpc.StatusCode.ABORTED),
    (ValueError, grpc.StatusCode.INVALID_ARGUMENT),
    (ConvoyError, grpc.StatusCode.FAILED_PRECONDITION),
]


@dataclass(frozen=True)
class Call:
    """One of the Director's calls, which it serves with the method of this `name`.

    `read_request` and `read_reply` decode a message and check its type. A call that moves blobs
    goes on with raw bytes after its first message.
    """

    name: str
    roles: tuple[str, ...]
    read_request: Callable[[bytes], Any]
    read_reply: Callable[[bytes], Any]

    @property
    def path(self) -> str:
        return f"/{SERVICE}/{self.name}"


ALL: list[Call] = []


def _call(name: str, roles: tuple[str, ...], request: object, reply: object) -> Call:
    """Declare a call, with the types of its messages."""
    read_request = msgspec.msgpack.Decoder(request).decode
    read_reply = msgspec.msgpack.Decoder(reply).decode
    call = Call(name, roles, read_request, read_reply)
    ALL.append(call)
    return call


GET_TASKS = _call("get_tasks", SITE, m.Heartbeat, m.Orders)
SEND_TASK_RESULTS = _call("send_task_results", SITE, m.TaskResult | m.Output, m.Empty)
GET_EXPERIMENT = _call("get_experiment", SITE, m.Assignment, m.Experiment)
GET_TIME = _call("get_time", SITE, m.Empty, m.Clock)
GET_BLOBS = _call("get_blobs", SITE, m.Fetch, m.Empty)
PUT_BLOBS = _call("put_blobs", SITE + USER, m.Offer, m.Wanted)
SUBMIT = _call("submit", USER, m.Submission, r.RunInfo)
RESUME = _call("resume", USER, m.Resumption, events.Resumed)
STOP = _call("stop", USER, r.RunQuery, r.RunInfo)
SKIP = _call("skip", USER, r.RunQuery, r.RunInfo)
DELETE = _call("delete", USER, r.RunQuery, m.Empty)
GET_RUN = _call("get_run", USER, r.RunQuery, r.Progress)
WATCH_RUN = _call("watch_run", USER, r.RunQuery, r.Progress)
GET_FLOW_STATE = _call("get_flow_state", USER, r.RunQuery, r.FlowState)
GET_RESULTS = _call("get_results", USER, r.RunQuery, r.OwnResults)
LIST_RUNS = _call("list_runs", USER, m.Empty, list[r.RunInfo])
GET_FEDERATION = _call("get_federation", USER, m.Empty, r.FederationInfo)
ENROL = _call("enrol", INVITED, m.Certificate, m.Certificate)
RENEW = _call("renew", SITE + USER, m.Certificate, m.Certificate)

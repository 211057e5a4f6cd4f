"""The messages between a fork server and its client. Each is one line of JSON."""

from __future__ import annotations

import json

import msgspec
from msgspec import Struct


class _Message(Struct, frozen=True, tag=True):
    folder: str  # the job's folder, which also tells the messages of different jobs apart


class Start(_Message, frozen=True):
    """Fork a child for the job. With a `command`, the child is replaced by that program."""

    command: list[str] = []


class Restart(_Message, frozen=True):
    """Start again without torch, whose memory is of no use to a script in another interpreter."""


class Started(_Message, frozen=True):
    pid: int


class NotStarted(_Message, frozen=True):
    bad_input: str = ""
    machine_fault: str = ""
    error: str = ""


class Exited(_Message, frozen=True):
    status: int  # the exit code, or minus the number of the signal


class Restarting(_Message, frozen=True):
    pass


Request = Start | Restart
Response = Started | NotStarted | Exited | Restarting


def encode(message: Request | Response) -> str:
    # Unlike msgspec's JSON, Python's takes the surrogates that stand for undecodable bytes.
    return json.dumps(msgspec.to_builtins(message)) + "\n"


def decode_request(line: bytes) -> Request:
    request: Request = msgspec.convert(json.loads(line), Request)
    return request


def decode_response(line: bytes) -> Response:
    response: Response = msgspec.convert(json.loads(line), Response)
    return response

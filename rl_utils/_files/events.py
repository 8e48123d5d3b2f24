"""The records of a TensorBoard event file. TensorBoard's own reader checks each in Python, which takes minutes."""

import re
import struct
from collections.abc import Iterator
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

OUR_NAME = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}\.\d+(\.[0-9a-f]{12})?")
"""A run names its files by the time, a count and its id. TensorBoard's writers put a host name after the time."""

_HEADER = struct.Struct("<QI")  # the event's length, and a checksum of that
_FOOTER_BYTES = 4  # a checksum of the event


def records(data: bytes) -> Iterator[tuple[Any, bytes]]:
    """Each event, and the bytes of its whole record. A damaged one raises protobuf's DecodeError."""
    at = 0
    while at + _HEADER.size <= len(data):
        start = at + _HEADER.size
        stop = start + _HEADER.unpack_from(data, at)[0]
        if stop > len(data):  # The run was killed as it wrote this one.
            return
        yield Event.FromString(data[start:stop]), data[at : stop + _FOOTER_BYTES]
        at = stop + _FOOTER_BYTES

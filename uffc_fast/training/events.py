"""TensorBoard's event files, for scalars only.

TensorBoard's own writer would bring gRPC and a web server into every install. A file is a series
of TFRecords, each holding one `Event` message of tensorboard/compat/proto/event.proto.
"""

import ctypes
import struct
import time
from pathlib import Path

_CASTAGNOLI = 0x82F63B78  # CRC-32C's polynomial, reflected
_CRC_MASK = 0xA282EAD8

# A protobuf key is a field's number and, in its lowest three bits, its wire type.
_VARINT, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5
_EVENT_WALL_TIME = bytes([1 << 3 | _DOUBLE])
_EVENT_STEP = bytes([2 << 3 | _VARINT])
_EVENT_FILE_VERSION = bytes([3 << 3 | _BYTES])
_EVENT_SUMMARY = bytes([5 << 3 | _BYTES])
_EVENT_SESSION_LOG = bytes([7 << 3 | _BYTES])
_SUMMARY_VALUE = bytes([1 << 3 | _BYTES])
_VALUE_TAG = bytes([1 << 3 | _BYTES])
_VALUE_SCALAR = bytes([2 << 3 | _FLOAT])
_STATUS_START = bytes([1 << 3 | _VARINT, 1])


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (_CASTAGNOLI if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    rotated = crc >> 15 | crc << 17
    return struct.pack("<I", (rotated + _CRC_MASK) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    rest, low_bits = divmod(number, 128)
    return bytes([low_bits | 128]) + _varint(rest) if rest else bytes([low_bits])


def _field(key: bytes, content: bytes) -> bytes:
    """A string or a nested message."""
    return key + _varint(len(content)) + content


class EventWriter:
    """Writes a new event file.

    Args:
        folder: where to put it. It is made if need be.
        purge_step: TensorBoard hides what earlier files hold from this step on.
    """

    def __init__(self, folder: Path, purge_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._file = (folder / f"events.out.tfevents.{seconds:010}.{nanoseconds:09}").open("ab")
        self._write(0, _field(_EVENT_FILE_VERSION, b"brain.Event:2"))
        self._write(purge_step, _field(_EVENT_SESSION_LOG, _STATUS_START))

    def add_scalar(self, tag: str, number: float, step: int) -> None:
        """Add `number`, as a float32, to the curve named `tag`."""
        single = ctypes.c_float(number).value  # infinite on overflow, where `struct` would raise
        value = _field(_VALUE_TAG, tag.encode()) + _VALUE_SCALAR + struct.pack("<f", single)
        summary = _field(_SUMMARY_VALUE, value)
        self._write(step, _field(_EVENT_SUMMARY, summary))

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _write(self, step: int, payload: bytes) -> None:
        event = _EVENT_WALL_TIME + struct.pack("<d", time.time())
        event += _EVENT_STEP + _varint(step)
        event += payload
        length = struct.pack("<Q", len(event))
        self._file.write(length + _checksum(length) + event + _checksum(event))
        self._file.flush()

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Caller(_message.Message):
    __slots__ = ("nonce", "proof")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    nonce: bytes
    proof: bytes
    def __init__(self, nonce: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("protocol_version", "nonce")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    nonce: bytes
    def __init__(self, protocol_version: _Optional[int] = ..., nonce: _Optional[bytes] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("proof", "bulk_port", "bulk_name")
    PROOF_FIELD_NUMBER: _ClassVar[int]
    BULK_PORT_FIELD_NUMBER: _ClassVar[int]
    BULK_NAME_FIELD_NUMBER: _ClassVar[int]
    proof: bytes
    bulk_port: int
    bulk_name: str
    def __init__(self, proof: _Optional[bytes] = ..., bulk_port: _Optional[int] = ..., bulk_name: _Optional[str] = ...) -> None: ...

class Ask(_message.Message):
    __slots__ = ("caller", "keys", "size", "digests", "traceparent", "each")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    EACH_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    keys: bytes
    size: int
    digests: bytes
    traceparent: str
    each: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., keys: _Optional[bytes] = ..., size: _Optional[int] = ..., digests: _Optional[bytes] = ..., traceparent: _Optional[str] = ..., each: _Optional[bool] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("count", "lease", "digests", "found")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    count: int
    lease: bytes
    digests: bytes
    found: bytes
    def __init__(self, count: _Optional[int] = ..., lease: _Optional[bytes] = ..., digests: _Optional[bytes] = ..., found: _Optional[bytes] = ...) -> None: ...

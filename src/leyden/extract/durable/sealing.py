"""Encrypts all that a run gives to its own Temporal server, which asks no one on the machine who they are."""

import os
from collections.abc import Sequence
from dataclasses import replace

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec

_ENCODING = {"encoding": b"binary/encrypted"}
_NONCE_BYTES = 12


class ForeignPayloadError(Exception):
    """It was not sealed with this key, so it is neither read nor believed."""


class _Sealer(PayloadCodec):
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        sealed = []
        for payload in payloads:
            nonce = os.urandom(_NONCE_BYTES)
            data = nonce + self._cipher.encrypt(nonce, payload.SerializeToString(), None)
            sealed.append(Payload(metadata=_ENCODING, data=data))
        return sealed

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        try:
            opened = [self._cipher.decrypt(one.data[:_NONCE_BYTES], one.data[_NONCE_BYTES:], None) for one in payloads]
        except (InvalidTag, ValueError):
            raise ForeignPayloadError from None
        return list(map(Payload.FromString, opened))


def sealing_converter(key: bytes) -> DataConverter:
    """A failure's message is sealed too, since a server's error may quote the prompt."""
    failures = DefaultFailureConverterWithEncodedAttributes
    return replace(DataConverter.default, payload_codec=_Sealer(key), failure_converter_class=failures)

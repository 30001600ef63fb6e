"""How Temporal is reached."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path

from temporalio import runtime as core
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.service import RPCError, TLSConfig

from leyden.errors import LeydenError
from leyden.extract.durable.activities import WORKER_NAME
from leyden.keys import read_key


@dataclass(frozen=True)
class Cluster:
    address: str | None = None  # None starts a server for the run
    namespace: str = "default"
    task_queue: str | None = None
    tls: bool | None = None  # by default, if there is a key or a certificate
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    api_key_file: Path | None = None
    heartbeat_seconds: float = 10

    def queue(self, model: str) -> str:
        """Workers of another model are left out by default."""
        return self.task_queue or f"leyden:{model}"

    def _tls_config(self) -> TLSConfig | bool:
        try:
            ca, cert, key = (path and path.read_bytes() for path in (self.ca_file, self.cert_file, self.key_file))
        except OSError as error:
            raise LeydenError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if bool(cert) != bool(key):
            raise LeydenError("--tls-cert and --tls-key go together.")
        secure = bool(ca or cert or self.api_key_file) if self.tls is None else self.tls
        if not secure:
            return False
        return TLSConfig(server_root_ca_cert=ca or None, client_cert=cert or None, client_private_key=key or None)

    async def connect(
        self, address: str, retry_seconds: float = 0, converter: DataConverter = DataConverter.default
    ) -> Client:
        tls = self._tls_config()
        api_key = read_key(self.api_key_file) if self.api_key_file else None
        logging.getLogger("temporalio").setLevel(logging.ERROR)  # it warns of every retry, with a traceback
        quiet = core.Runtime(telemetry=core.TelemetryConfig(logging=None))
        clock = asyncio.get_running_loop().time
        deadline = clock() + retry_seconds
        while True:
            try:
                async with asyncio.timeout(20):
                    client = await Client.connect(
                        address,
                        namespace=self.namespace,
                        tls=tls,
                        api_key=api_key,
                        identity=WORKER_NAME,
                        runtime=quiet,
                        data_converter=converter,
                    )
                    await client.count_workflows("WorkflowId = 'leyden'")  # tries the namespace and the key
                return client
            except (RuntimeError, RPCError, ValueError, TimeoutError) as error:
                if clock() >= deadline:
                    reason = " ".join(str(error).split())[-300:] or "it does not answer"
                    raise LeydenError(f"Temporal at {address} cannot be used: {reason}") from None
                await asyncio.sleep(0.05)

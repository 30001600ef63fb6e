"""Who may talk to the server: programs on this machine, and no web page from elsewhere."""

import ipaddress
from urllib.parse import urlsplit

from fastapi import HTTPException, Request


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


async def check_access(request: Request) -> None:
    """A page can send to a loopback port, directly (Origin shows it) or by rebinding its name (Host does)."""
    for header, prefix in (("Host", "//"), ("Origin", "")):
        if (value := request.headers.get(header)) is None:
            continue
        try:
            host = urlsplit(prefix + value).hostname or ""
        except ValueError:
            host = ""
        if not is_loopback(host):
            raise HTTPException(403, f"The {header} header must name localhost or a loopback address.")

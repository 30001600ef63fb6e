"""An e-mail: its headers, its body, and then each attachment under its name."""

import email
import email.policy
from collections.abc import Callable, Iterator
from dataclasses import replace
from email.message import Message

from leyden.extract.documents.composer import Composer
from leyden.extract.documents.document import Document, UnreadableError
from leyden.extract.documents.encoding import decode
from leyden.extract.documents.html.reader import read_html

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
ReadAttachment = Callable[[str, bytes], Document]  # by its name and its content


def _leaves(part: Message) -> Iterator[Message]:
    """Those that a mail program shows. Of alternatives, that is the richest."""
    if part.get_content_type() in _ENCRYPTED:
        raise UnreadableError("it is encrypted")
    children = part.get_payload()
    if part.get_content_maintype() != "multipart" or not isinstance(children, list):
        yield part
        return
    parts = [child for child in children if isinstance(child, Message)]
    if part.get_content_subtype() == "alternative":
        readable = [
            child for child in parts if child.get_content_type().startswith(("text/plain", "text/html", "multi"))
        ]
        parts = readable[-1:] or parts
    for child in parts:
        yield from _leaves(child)


def _content(part: Message) -> bytes:
    payload = part.get_payload(0) if part.get_content_maintype() == "message" else part.get_payload(decode=True)
    return payload.as_bytes() if isinstance(payload, Message) else payload if isinstance(payload, bytes) else b""


def _is_body(part: Message) -> bool:
    return part.get_content_type() in ("text/plain", "text/html") and part.get_content_disposition() != "attachment"


def _is_decoration(part: Message) -> bool:
    """A picture in the body, or a digital signature."""
    is_inline = part.get_content_disposition() != "attachment"
    return (part.get_content_maintype() == "image" and is_inline) or part.get_content_type().endswith("-signature")


def read_mail(data: bytes, legacy_encoding: str | None, read_attachment: ReadAttachment) -> Document:
    if b"\0" in data[:4]:  # saved as UTF-16, which the parser of mail does not read
        data = decode(data, None)[0].encode()
    message = email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf"), policy=email.policy.default)
    if not any(name in message for name in _HEADERS):
        raise UnreadableError("it has none of an e-mail's headers")
    composer = Composer()
    composer.paragraph("\n".join(f"{name}: {message[name]}" for name in _HEADERS if name in message))
    parts = [part for part in _leaves(message) if not _is_decoration(part)]
    guessed = None
    for part in sorted(parts, key=lambda part: not _is_body(part)):
        name = part.get_filename() or ("message.eml" if part.get_content_maintype() == "message" else "unnamed")
        try:
            if _is_body(part):
                stated = part.get_content_charset("us-ascii")
                text, encoding = _body_text(_content(part), legacy_encoding if stated == "us-ascii" else stated)
                guessed = guessed or (encoding if stated == "us-ascii" else None)
                if text.strip():
                    composer.include(read_html(text) if part.get_content_subtype() == "html" else Document(text, []), 0)
                continue
            attached = read_attachment(name, _content(part))
        except UnreadableError as error:
            composer.unread.append(f"{'its body' if _is_body(part) else f'the attachment {name}'}: {error}")
            continue
        composer.heading(0, f"Attachment: {name}")
        composer.include(attached, 0)
        composer.unread += [f"the attachment {name}: {why}" for why in attached.unread]
    return replace(composer.document(by_convention_too=False), encoding=guessed)


def _body_text(content: bytes, encoding: str | None) -> tuple[str, str | None]:
    if encoding == "iso-8859-1":  # mail programs, like browsers, read that label as its superset
        encoding = "cp1252"
    return decode(content, encoding)

"""The ZIP archive that each of these files is."""

import io
import zipfile

from leyden.extract.documents.document import UnreadableError

MOST_UNPACKED_MIB = 512
MOST_MEMBERS = 20_000
_FORMATS = {"word": "docx", "xl": "xlsx", "ppt": "pptx"}  # by the folder of their parts


def format_of(data: bytes) -> str:
    """Nothing is unpacked. The stated sizes can be trusted, since `zipfile` gives no byte beyond them."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) > MOST_UNPACKED_MIB << 20:
        raise UnreadableError(f"it unpacks to more than the limit of {MOST_UNPACKED_MIB} MiB")
    if len(members) > MOST_MEMBERS:
        raise UnreadableError(f"it has more than the limit of {MOST_MEMBERS:,} parts")
    folders = {member.filename.partition("/")[0] for member in members if member.filename.endswith(".xml")}
    for folder, form in _FORMATS.items():
        if folder in folders:
            return form
    raise UnreadableError("it is an archive, and not a file of Word, Excel or PowerPoint")

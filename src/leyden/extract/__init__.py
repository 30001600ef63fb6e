"""Facts from documents, each tied to a quote, in a run that survives crashes."""

from importlib.util import find_spec

from leyden.errors import LeydenError


def require_extra() -> None:
    if not all(map(find_spec, ("temporalio", "pdfplumber", "docx", "tinyhtml5"))):
        raise LeydenError('Extraction needs the extra `extract`. In the checkout, run: pip install ".[extract]"')

import pytest

from leyden.errors import LeydenError
from leyden.lab.records.folder import RecordFolder
from leyden.lab.records.schema import Run
from leyden.lab.workloads import Depth
from tests.lab.mock import Mock


def test_records_survive_git_and_show_tampering(tmp_path, measured):
    run = measured(Mock(decode=0.01), Depth(quick=True))
    records = RecordFolder(tmp_path / "lab")
    path = records.path(run.id)
    text = path.read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert records.all(Run) == [run]
    for changed, words in [
        (text.replace('"output_tokens":32', '"output_tokens":33'), "has been altered"),
        (text.replace('"version": 1', '"version": 2'), "a newer Leyden"),
        (text[:500], "is damaged"),
    ]:
        path.write_text(changed)
        with pytest.raises(LeydenError, match=words):
            records.all(Run)

import pytest

from leyden.errors import LeydenError
from leyden.extract.judging.labels import read_labels


@pytest.mark.parametrize(
    ("text", "words"), [("id,clean\nf1,maybe", "f1 has clean = 'maybe'"), ("id,x\nf1,y", "no label"), ("{", "neither")]
)
def test_mistakes_in_labels(tmp_path, text, words):
    (tmp_path / "labels").write_text(text)
    with pytest.raises(LeydenError, match=words):
        read_labels(tmp_path / "labels")

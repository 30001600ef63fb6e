import pytest
import typer

from leyden.cli.options import parse_size


def test_sizes_as_people_write_them():
    sizes = {"2GiB": 2 << 30, "256 mib": 256 << 20, "1.5G": 3 << 29, "2Gi": 2 << 30, "500MB": 500_000_000, "0": 0}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize("text", ["", "-1GiB", "1,5GB", "lots", "1e999"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(typer.BadParameter, match="such as 512MiB"):
        parse_size(text)

import pytest

from tests.extract.documents.samples import paragraphs, split


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_structure(tmp_path, encoding):
    html = (
        '<meta charset="utf-8"><title>T</title><script>no()</script><nav>Menu</nav><h1>Caf<b>é</b></h1><p>A &amp;\r\n'
        " <i>“B”</i><!-- no --><p>C<br>D<h2>Sub</h2><table><tr><td>1<td>2</table><pre>a\n  b</pre>"
        + "<div>" * 1100
        + "end"
    )
    assert split(tmp_path / "a.html", html.encode(encoding)) == [
        ("Café", "A & “B”\n\nC\nD"),
        ("Café > Sub", "| 1 | 2 |\n\na\n  b\n\nend"),
    ]


@pytest.mark.parametrize(
    ("html", "shown"),
    [
        ("Fee <del>50</del><ins>40</ins>.", ["Fee 40."]),
        ("<style>.old {text-decoration: line-through}</style>Fee <span class=old>50</span>40.", ["Fee 40."]),
        ("10<sup>-3</sup> H<sub>2</sub>O 1<sup>st</sup> x<sup>n</sup>", ["10⁻³ H₂O 1st x^(n)"]),
        ("5<span style='vertical-align: super'>2</span>", ["5²"]),
        ("<style>p + p {display: none}</style><p>Yes.<p>No.", ["Yes."]),
        ("Yes.<i style='font-size:0'>No.</i><i style='position:absolute;left:-9999px'>No.</i>", ["Yes."]),
        ("<p style='visibility:hidden'>No.<b style='visibility:visible'>Yes.</b>", ["Yes."]),
        ("<style>@media print {p {display: none}}</style><p>Yes.", ["Yes."]),
        ("<ol type=a start=2><li>x<ol type=i><li>y</ol><li value=5>z</ol>", ["b. x", "  i. y", "e. z"]),
        ("<ol reversed><li>x<li>y</ol>", ["2. x", "1. y"]),
        ("<input type=radio checked>A <input type=radio>B <input value=7>", ["☑ A ☐ B 7"]),
        ("Term: <select><option>1<option selected>2</select>", ["Term: 2"]),
        ("<p style='display:flex'><span>12</span><span>30</span>", ["12 30"]),
        (
            "<table><tr><th rowspan=2>Tier<th colspan=2>Fee<tr><th>Day<th>Night<tr><td>Gold<td><td>9</table>",
            ["| Tier | Fee Day | Fee Night |\n| Gold |  | 9 |"],
        ),
    ],
)
def test_what_a_reader_sees(html, shown):
    assert paragraphs("a.html", html) == shown

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "docs/examples"
read_csv = runpy.run_path(str(EXAMPLES / "labelled_csv.py"))["read_labelled_csv"]
ROWS = [["Café, fine", "pos"], ["NA", "neg"]]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Café, fine",pos\nNA,neg\n',
        "\ufeffLabel;id;Text\r\npos;1;Café, fine\r\n;;\r\nneg;2;NA\r\n",
        "My reviews, May\n\ntext\tlabel\nCafé, fine\tpos\nNA\tneg",
        'label,v2,,\npos,"Café, fine",,\nneg,NA,,\n',
        'category,text\npos,"Café, fine"\nneg,NA',
    ],
)
def test_csv_dialects(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert read_csv(tmp_path / "a.csv").to_numpy().tolist() == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nCafé,pos".encode("cp1252"), "ENCODING="),
        (b"a,b,c\n1,2,3", "TEXT="),
        (b"v1,v2\npos,good\nneg,bad", "TEXT="),
        (b"text,label\ngood, really,pos", "line 2 has more cells"),
        (b"text,label\ngood,pos\nbad,", "line 3 has no 'label'"),
        (b"a good film,pos\na fine film,pos\na nice film,pos", "one header row"),
        (b"text,label\ngood,pos\nfine,Pos.", "line 3 has the label 'Pos.', and an earlier one 'pos'"),
        (b'label,text\npos,good\nneg,"bad\npos,fine', "line 3 has a cell that opens with a quote"),
        (b'text,label\n"good,pos\n"bad, really",neg\nfine,pos', "line 2 has a cell that opens with a quote"),
    ],
)
def test_ambiguous_csv_raises(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_csv(tmp_path / "a.csv")

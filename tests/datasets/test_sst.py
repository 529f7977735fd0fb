import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skctx.datasets import fetch_sst, load_sample, load_sst, sst
from tests.helpers import serve_http

TREES = (
    "(4 (2 -LRB-) (4 (2 8\u00a01\\/2) (4 (3 gem) (2 -RRB-))))\n"
    "(2 (2 It) (2 exists))\n"
    "(1 (2 It) (0 (0 s\\*cks) (2 -RRB-)))\n"
)
TEXTS = ["( 8\u00a01/2 gem )", "It exists", "It s*cks )"]


def write_split(directory, content):
    (directory / "train.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


@pytest.mark.parametrize(
    ("n_classes", "labels"),
    [
        (5, ["very positive", "neutral", "negative"]),
        (3, ["positive", "neutral", "negative"]),
        (2, ["positive", None, "negative"]),
    ],
)
def test_sentences(tmp_path, n_classes, labels):
    frame = load_sst(write_split(tmp_path, TREES), "train", n_classes)
    assert list(frame.columns) == ["text", "label"]
    assert frame.to_numpy().tolist() == [[text, label] for text, label in zip(TEXTS, labels, strict=True) if label]


def test_phrases_are_distinct(tmp_path):
    frame = load_sst(write_split(tmp_path, TREES), phrases=True)
    assert len(frame) == 13
    assert ["s*cks )", "very negative"] in frame.to_numpy().tolist()


def test_bom_and_crlf(tmp_path):
    assert load_sst(write_split(tmp_path, "\ufeff" + TREES.replace("\n", " \r\n\r\n")))["text"].tolist() == TEXTS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("(2 (2 a) (2 b)", "never closed"),
        ("(2 a))", "outside the tree"),
        ("(2 a) (2 b)", "outside the tree"),
        ("text,label", "outside the tree"),
        ("(7 a)", "score from 0 to 4"),
        ("(2 )", "no words"),
        ("(2 " * 1001 + "a" + ")" * 1001, "more than 1,000 levels"),
        ("(2 café)".encode("cp1252"), "not UTF-8"),
    ],
    ids=range(8),
)
def test_error_reports_line_number(tmp_path, line, message):
    with pytest.raises(ValueError, match=rf"train\.txt, line 4: .*{message}"):
        load_sst(write_split(tmp_path, TREES.encode() + (line if isinstance(line, bytes) else line.encode())))


def test_max_depth(tmp_path):
    assert len(load_sst(write_split(tmp_path, "(2 a " * 1000 + ")" * 1000), phrases=True)) == 1000


leaves = st.text("abé.-\u2028", min_size=1).map(lambda word: (f"(2 a{word}a)", [f"a{word}a"]))
trees = st.recursive(
    leaves, lambda tree: st.tuples(tree, tree).map(lambda t: (f"(3 {t[0][0]} {t[1][0]})", t[0][1] + t[1][1]))
)


@given(tree=trees)
def test_trees_round_trip(tmp_path, tree):
    assert load_sst(write_split(tmp_path, tree[0]))["text"].tolist() == [" ".join(tree[1])]


def test_invalid_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no dev\.txt.*fetch_sst"):
        load_sst(tmp_path, "dev")
    with pytest.raises(ValueError, match="'dev'"):
        load_sst(tmp_path, "validation")
    with pytest.raises(ValueError, match="holds no trees"):
        load_sst(write_split(tmp_path, "\n"))


def test_real_treebank(data):
    sizes = {n: [len(load_sst(data / "sst", split, n)) for split in ("train", "dev", "test")] for n in (2, 5)}
    assert sizes == {2: [6920, 872, 1821], 5: [8544, 1101, 2210]}
    assert not load_sst(data / "sst")["text"].str.contains(r"\\|-LRB-").any()


@pytest.mark.parametrize("fault", ["truncated", "html", "status"])
def test_fetch_caches_and_removes_failed_downloads(tmp_path, monkeypatch, fault):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("trees/dev.txt", TREES)
    body = buffer.getvalue()
    faults = {
        "truncated": (200, {"Content-Length": len(body) + 9}, body),
        "html": (200, {}, b"<html>Sign in to the wifi</html>"),
        "status": (503, {}, b""),
    }
    responses = [(200, {}, body), faults[fault]]
    monkeypatch.setenv("SKCTX_HOME", str(tmp_path))
    with serve_http(lambda path: responses.pop()) as (url, requests):
        monkeypatch.setattr(sst, "URL", f"{url}/trees.zip")
        with pytest.raises(OSError, match=r"Could not download.*save it as"):
            fetch_sst("dev")
        assert [path for path in (tmp_path / "sst").iterdir() if path.suffix != ".lock"] == []
        assert fetch_sst("dev")["text"].tolist() == fetch_sst("dev", 3)["text"].tolist() == TEXTS
    assert len(requests) == 2


def test_load_sample():
    sample = load_sample()
    assert sample["text"].is_unique
    assert sample["label"].value_counts().to_dict() == {"positive": 160, "negative": 160}

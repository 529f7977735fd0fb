"""CoNLL and CSV files as other programs write them."""

import csv
import io

import pytest

from skctx.datasets import load_conll
from tests.test_labelled_csv import read_csv

SENTENCES = [[("He", "O"), ('"', "O"), ("Ada", "B-PER"), (",", "O")], [("Paris", "B-LOC"), ("won", "O"), ("2", "O")]]


def format_conll(line, separator="\n"):
    return separator.join(
        "".join(
            line.format(sentence=s, index=i, word=word, tag=tag) + "\n" for i, (word, tag) in enumerate(sentence, 1)
        )
        for s, sentence in enumerate(SENTENCES, 7)
    )


def format_quoted(quoting):
    output = io.StringIO()
    csv.writer(output, delimiter="\t", quoting=quoting).writerows([*SENTENCES[0], [], *SENTENCES[1]])
    return output.getvalue()


CONLL_FILES = {
    "tag first": format_conll("{tag}\t{word}"),
    "sentence number first": format_conll("{sentence}\t{word}\t{tag}"),
    "sentence number, no empty lines": format_conll("s{sentence}\t{word}\t{tag}", separator=""),
    "both numbers": format_conll("{sentence}\t{index}\t{word}\t{tag}"),
    "CR CR LF": format_conll("{word} {tag}").replace("\n", "\r\r\n"),
    "minimal quoting": format_quoted(csv.QUOTE_MINIMAL),
    "full quoting": format_quoted(csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", CONLL_FILES)
def test_conll_layouts(tmp_path, name):
    (tmp_path / "a.conll").write_bytes(CONLL_FILES[name].encode())
    assert [list(zip(*row, strict=True)) for row in load_conll(tmp_path / "a.conll").to_numpy()] == SENTENCES


def test_pos_column_before_the_word_column_raises(tmp_path):
    (tmp_path / "a.conll").write_text("".join(f"{'NV'[i % 2]}\tword{i}\n" for i in range(30)))
    with pytest.raises(ValueError, match="Give word_column and tag_column"):
        load_conll(tmp_path / "a.conll")


def test_conllu_whose_xpos_tags_look_like_entity_tags(tmp_path):
    rows = ["1 a a ADP E", "2 casa casa NOUN S", "3 qui qui ADV B"]
    (tmp_path / "a.conllu").write_text("".join(row.replace(" ", "\t") + "\t_\t0\troot\t_\t_\n" for row in rows))
    assert load_conll(tmp_path / "a.conllu")["tags"].tolist() == [["ADP", "NOUN", "ADV"]]


def test_the_propositions_and_conll_2003(data):
    path = data / "propositions" / "en_ewt-up-dev.conllu"
    frame = load_conll(path)
    assert len(frame) == path.read_text().count("# sent_id")
    assert frame.iloc[0].str[:4].tolist() == [["From", "the", "AP", "comes"], ["ADP", "DET", "PROPN", "VERB"]]
    assert load_conll(path, word_column=1, tag_column=4)["tags"][0][:2] == ["IN", "DT"]
    frame = load_conll(data / "conll2003" / "eng.testa")
    assert (len(frame), frame["words"].str.len().sum()) == (3250, 51362)
    assert {tag[2:] for tags in frame["tags"] for tag in tags} == {"", "LOC", "MISC", "ORG", "PER"}


ROWS = [["ok", "very positive"], ["meh", "very negative"], ["fun", "very positive"], ["no", "very negative"]]
CSV_FILES = {
    "write.table": '"text"\t"label"\n' + "".join(f'"{i}"\t"{a}"\t"{b}"\n' for i, (a, b) in enumerate(ROWS, 1)),
    "write.table, label first": '"label","text"\n'
    + "".join(f'"{i}","{b}","{a}"\n' for i, (a, b) in enumerate(ROWS, 1)),
    "long labels": "review,sentiment\n" + "".join(f"{a},{b}\n" for a, b in ROWS),
    "JSON Lines": "".join(f'{{"id": 1, "text": "{a}", "label": "{b}"}}\n' for a, b in ROWS),
}


@pytest.mark.parametrize("name", CSV_FILES)
def test_demo_table_formats(tmp_path, name):
    (tmp_path / "a").write_text(CSV_FILES[name])
    assert read_csv(tmp_path / "a").to_numpy().tolist() == ROWS


def test_two_stray_quotes_do_not_merge_rows(tmp_path):
    rows = [['"so good', "pos"], ["bad", "neg"], ['a 12"', "pos"], ["dull", "neg"]]
    (tmp_path / "a").write_text("text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows))
    assert read_csv(tmp_path / "a").to_numpy().tolist() == rows
    (tmp_path / "a").write_text((tmp_path / "a").read_text().replace("\t", ","))
    with pytest.raises(ValueError, match="line 2 has a cell that opens with a quote"):
        read_csv(tmp_path / "a")


def test_a_quoted_text_may_span_lines(tmp_path):
    (tmp_path / "a").write_text('text,label\n"Fine, really\nand short",pos\ndull,neg\n')
    assert read_csv(tmp_path / "a").to_numpy().tolist() == [["Fine, really\nand short", "pos"], ["dull", "neg"]]


def test_two_stray_quotes_after_the_label(tmp_path):
    rows = [["pos", '"so good'], ["neg", "bad"], ["pos", 'a 12"'], ["neg", "dull"]]
    (tmp_path / "a").write_text("label\ttext\n" + "".join(f"{a}\t{b}\n" for a, b in rows))
    assert read_csv(tmp_path / "a")[["label", "text"]].to_numpy().tolist() == rows

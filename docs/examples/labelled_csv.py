"""Read texts and labels from a CSV, TSV or JSON Lines file, for demo.py and tweets.py."""

import csv
import io
import json
import unicodedata
from collections import Counter
from pathlib import Path

import pandas as pd

csv.field_size_limit(10_000_000)


def read_labelled_csv(path, text=None, label=None, encoding="utf-8-sig"):
    """Return a DataFrame with the columns "text" and "label".

    `text` and `label` are column names in the file. They default to "text" and "label", or are inferred if the file
    has only two columns.
    """
    try:
        content = Path(path).read_text(encoding=encoding)
    except UnicodeError:
        raise ValueError(
            f"{path} is not in the encoding {encoding}. Save it as UTF-8, or name its encoding: ENCODING=cp1252."
        ) from None
    is_json = Path(path).suffix in (".json", ".jsonl", ".ndjson") or content.lstrip().startswith("{")
    separator, rows = (_read_json_lines if is_json else _read_table)(path, content)
    expected_names = {(text or "text").casefold(), (label or "label").casefold()}
    table_indices = [i for i, (_, cells) in enumerate(rows) if sum(bool(cell.strip()) for cell in cells) > 1]
    if len(table_indices) < 2:
        raise ValueError(
            f"{path} has no table of texts and labels. It needs a header and two columns, separated by commas, "
            "semicolons, tabs or bars, not by spaces."
        )
    # Lines above the header are treated as a title and skipped.
    header_index = next(
        (i for i in table_indices[:20] if expected_names <= set(_normalize_names(rows[i][1]))), table_indices[0]
    )
    names, body = _normalize_names(rows[header_index][1]), rows[header_index + 1 :]
    text_index, label_index = _choose_columns(path, names, body, text, label)
    if any(_normalize_names(cells)[label_index : label_index + 1] == [names[label_index]] for _, cells in body):
        raise ValueError(f"{path}: {names[label_index]!r} is both a column's name and a label. Give it one header row.")

    last_index = max(i for i, name in enumerate(names) if name)
    records, spellings = [], {}
    for line, cells in body:
        if any(cell.strip() for cell in cells[last_index + 1 :]):
            if text_index != last_index:
                raise ValueError(f"{path}, line {line} has more cells than the header. Put its text in quotes.")
            # The text contains the separator and was not quoted, so rejoin its cells.
            cells = [*cells[:last_index], separator.join(cells[last_index:]).rstrip(separator)]
        if len(cells) <= max(text_index, label_index) or not cells[label_index].strip():
            raise ValueError(
                f"{path}, line {line} has no {names[label_index]!r} or no {names[text_index]!r}. Fill or drop it."
            )
        value = unicodedata.normalize("NFC", cells[label_index].strip())
        if (first := spellings.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip("."), value)) != value:
            raise ValueError(f"{path}, line {line} has the label {value!r}, and an earlier one {first!r}. Use one.")
        records.append((cells[text_index].strip(), value))
    return pd.DataFrame(records, columns=["text", "label"])


def _read_json_lines(path, content):
    records = {}
    for number, line in enumerate(content.split("\n"), start=1):
        try:
            records |= {number: dict(json.loads(line))} if line.strip() else {}
        except (TypeError, ValueError):
            raise ValueError(f"{path}, line {number} is not a JSON object. JSON Lines has one on each line.") from None
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    rows = [
        (number, ["" if record.get(name) is None else str(record[name]) for name in names])
        for number, record in records.items()
    ]
    return "", [(0, names), *rows]


def _read_table(path, content):
    """Detect the separator, and return it with the (line number, cells) of every non-empty row."""
    literal = {separator: _parse_rows(content, separator, csv.QUOTE_NONE)[0] for separator in ",;\t|"}
    quoted = {separator: _parse_rows(content, separator, csv.QUOTE_MINIMAL) for separator in literal}
    separator = max(literal, key=lambda sep: _count_regular_rows(literal[sep] if quoted[sep][1] else quoted[sep][0]))
    rows, stray_line = quoted[separator]
    stray_line = stray_line or _find_merged_rows(rows, dict(literal[separator]), separator == "\t")
    if stray_line and separator != "\t":  # quotes in TSV files are usually literal characters
        raise ValueError(
            f"{path}, line {stray_line} has a cell that opens with a quote and does not end with one. "
            'Put the whole cell in quotes, and double those inside it: """Fine"" is the word".'
        )
    rows = literal[separator] if stray_line else rows
    # R's write.table begins each row with a unique name, for which the header has no cell.
    row_names = {cells[0] for _, cells in rows[1:] if len(cells) == len(rows[0][1]) + 1 > 2}
    if len(row_names) == len(rows) - 1 > 1:
        rows[1:] = [(line, cells[1:]) for line, cells in rows[1:]]
    return separator, rows


def _find_merged_rows(rows, literal_rows, is_tab_separated):
    """Return the line number at which two stray quotes merged several rows into one cell, or None.

    A multi-line cell counts as merged rows if its first two lines are complete rows when quotes are ignored. Texts
    often contain commas, so unless `is_tab_separated`, the quoted part must also contain another row's label.
    """
    multiline_rows = [(line, cells) for line, cells in rows if any("\n" in cell for cell in cells)]
    values = {item for _, cells in rows for item in enumerate(cells) if item[1].strip() and "\n" not in item[1]}
    for line, cells in multiline_rows:
        index = next(i for i, cell in enumerate(cells) if "\n" in cell)
        first, second = literal_rows.get(line, []), literal_rows.get(line + 1, [])
        enclosed = [*list(enumerate(first))[index + 1 :], *enumerate(second[:index])]
        if len(first) == len(second) == len(cells) and (is_tab_separated or values.intersection(enclosed)):
            return line
    return None


def _parse_rows(content, separator, quoting):
    """Return the non-empty rows, and the line number at which a stray quote stopped the parser, or None."""
    reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True, quoting=quoting, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows += [(line, cells)] * any(cell.strip() for cell in cells)
            line = reader.line_num + 1
    except csv.Error:
        return rows, line
    return rows, None


def _count_regular_rows(rows):
    """Count the rows that have the most common cell count above 1. The correct separator maximizes this."""
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)


def _normalize_names(cells):
    return [cell.strip().casefold() for cell in cells]


def _choose_columns(path, names, body, text, label):
    """Return (text_index, label_index). With only two columns, the label defaults to the one whose values repeat."""
    present = [name for name in names if name]
    text = text.casefold() if text else "text" if "text" in present and label != "text" else None
    label = label.casefold() if label else "label" if "label" in present and text != "label" else None
    if len(present) == 2:
        counts = {name: len({"".join(cells[names.index(name) :][:1]) for _, cells in body}) for name in present}
        low_cardinality, high_cardinality = sorted(present, key=counts.get)
        if not (text or label) and 2 * counts[low_cardinality] <= counts[high_cardinality]:
            label = low_cardinality
        if text or label:
            other = low_cardinality if (text or label) == high_cardinality else high_cardinality
            text, label = text or other, label or other
    if text == label or names.count(text) != 1 or names.count(label) != 1:
        raise ValueError(f"{path} has the columns {present}. Name the two to use: TEXT=... LABEL=...")
    return names.index(text), names.index(label)

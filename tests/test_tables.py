"""Labels in a table, as spreadsheets and Kaggle save it."""

import csv
import io
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import write_class, write_folder
from test_data import load

from excite.data.sources import open_source

ROWS = [(f"{label}{i}", label) for label in ("cat", "dog") for i in range(5)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """As Kaggle has it: other images of the same names lie in test/."""
    root = tmp_path_factory.mktemp("tables")
    for folder in ("train", "test"):
        write_class(root / folder, len(ROWS))
        for i, (name, _) in enumerate(ROWS):
            (root / folder / f"{i}.png").rename(root / folder / f"{name}.png")
    return root


def read(root, text):
    (root / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    source = open_source(str(root / "labels.csv"))
    return [(os.path.relpath(p, root), source.classes[i]) for p, i in zip(source.images, source.labels, strict=True)]


@settings(max_examples=100)
@given(
    st.sampled_from([("path", "label"), ("Image ID", "Class"), ("id", "breed"), ("file_name", "kind"), None]),
    st.sampled_from(["train/{}.png", "train\\{}.png", "./train/{}.png", "{}.png", "{}.PNG", " {}.png "]),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from([[], [["My labels"], []]]),
    st.sampled_from([[], [""], ["", ""]]),
    st.permutations(ROWS),
)
def test_every_way_of_saving_gives_the_same_data(root, header, path, delimiter, quoting, end, mark, title, spare, rows):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=end)
    lines = [*([header] if header else []), *((path.format(name), label) for name, label in rows), ("", "")]
    writer.writerows([*title, *([*line, *spare] for line in lines)])
    assert read(root, mark + text.getvalue()) == [(f"train{os.sep}{name}.png", label) for name, label in ROWS]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("id,label\ncat0,0\ncat1,1.0", ["0", "1"]),
        (",id,size,target\n0,cat0,12,a\n1,cat1,13,b", ["a", "b"]),
        ("label,path\na,cat0\nb,cat1\nb,cat1\n,cat2", ["a", "b"]),
        ("image_id,healthy,rust\ncat0,1,0\ncat1,0,1", ["healthy", "rust"]),
        (
            'id,label\ncat0,"crane, wader"\ncat1,golden retriever\ncat2,golden',
            ["crane, wader", "golden", "golden retriever"],
        ),
        ("id,label\ncat0,NA\ncat1,None", ["NA", "None"]),
    ],
)
def test_labels(root, text, labels):
    assert [label for _, label in read(root, text)] == labels


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id,label\ncat0,a\ncat1,b\ncat2,a b", "line 4 has several labels.*excite.compare"),
        ("id,label\ncat0,a|b\ncat1,c", "line 2 has several labels"),
        ("id,tags\ncat0,clear\ncat1,clear water", "line 3 has several labels"),
        ("id,label\ncat0,a\ncat0,b", "lines 2 and 3 give one image two labels"),
        ("id,a,b\ncat0,1,1\ncat1,0,1", "line 2 has 2 labels"),
        ("id,label\ncat0,a,b\ncat1,b", "line 2 has more cells"),
        ("id,label\ncat0,Cat\ncat1,cat", "one class or two"),
        ("id,colour,size\ncat0,red,1\ncat1,blue,2", "rename the right one"),
        ("id,label,split\ncat0,a,train\ncat1,b,holdout", "line 3 has the split 'holdout'"),
        ("id,label\ncat0,a\ncow,b", "'cow' on line 3"),
        ("id,label\n", "no row with a label"),
        ("id,label,split\n", "no row with a label"),
        ("", "needs a column"),
        ("id,label\ncat0,é".encode("cp1252"), "CSV UTF-8"),
        ("id,label\ncat0,a".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_what_is_ambiguous_is_named(root, text, words):
    with pytest.raises(ValueError, match=words):
        read(root, text)


def test_a_name_in_two_folders_is_ambiguous(tmp_path):
    write_folder(tmp_path, "ab", 2)
    with pytest.raises(ValueError, match="write its whole path"):
        read(tmp_path, "id,label\n0,x\n1,y")


def test_a_table_gives_its_folders_data_and_its_own_groups_and_splits(tmp_path):
    photos, table = write_folder(tmp_path / "photos"), tmp_path / "labels.csv"
    rows = [(f"photos/{label}/{i}.png,{label}", i) for label in "abc" for i in range(10)]
    table.write_text("\n".join(["path,label", *(row for row, _ in rows)]))
    assert load(table).fingerprint == load(photos).fingerprint
    table.write_text("\n".join(["path,label,patient_id", *(f"{row},p{i // 2}" for row, i in rows)]))
    assert len({index % 10 // 2 for index in load(table).test.tolist()}) == 1
    table.write_text(
        "\n".join(["path,label,group,split", *(f"{r},{i // 2},{'Test' if i > 6 else 'train'}" for r, i in rows)])
    )
    data = load(table)
    assert (len(data.train), len(data.test)) == (21, 9)
    assert "3 of the 9 test images have their group in the training set" in data.notes[-1]

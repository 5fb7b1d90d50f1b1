import csv
import io
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgan.data import label_file
from tests.helpers import TINY_GAN, contents, picture

LABELS = {"a.png": "cat", "b c.png": "cat", "sub/é.png": "dog"}


@pytest.fixture
def flat():
    for name in LABELS:
        Path("flat", name).parent.mkdir(parents=True, exist_ok=True)
        picture(name).save(Path("flat", name))
    return "flat"


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.png,cat\nb c.png,cat\nsub/é.png,dog\n",
        "\ufeffFile Name;Class\r\na.png;cat\r\nb c.png;cat\r\n\r\nsub\\e\u0301.png;dog\r\n;\r\n",
        "sep=;\nlabel;note;image\ncat;1,5;a\ncat;;b c\ndog;;é\n",
        'a.png, cat\n"./b c.png", cat \n/home/me/flat/sub/é.png, dog',
        "cat\tA.PNG\ncat\tb c.png\ndog\tflat/sub/é.png\ncat\ta.png\n",
        "Labels for the shoot\n\nfile,label\na.png,cat\nb c.png,cat\nsub/é.png,dog\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_labels(cli, flat, text):
    Path("flat/labels.csv").write_bytes(text.encode())
    result = cli.json("prepare", flat, "--labels", "flat/labels.csv")
    assert (result["classes"], result["skipped"]) == ({"cat": 2, "dog": 1}, [])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"file,label\na.png,cat\n", "no label for 2 images: b c.png"),
        (b"a.png,cat\nb c.png,\nsub/\xc3\xa9.png,dog", "no label for 1 images: b c.png"),
        (b"a.png,cat\nz.png,cat\n", "1 rows that name no image: z.png"),
        (b"a.png,cat\na.png,dog\n", "two labels: a.png (cat, dog)"),
        (b"file,label\na.png,cat,dog\n", "An image can have one label"),
        (b"file,label,class\na.png,cat,dog\n", "several columns of labels"),
        (b"a.png,0,1,0\n", "Which of the columns"),
        (b"sub/\xe9.png,dog", "not UTF-8"),
        ("a.png,cat".encode("utf-16-le"), "not UTF-8"),
        (b"", "is empty"),
    ],
)
def test_missing_conflicting_and_unmatched_labels_fail_with_counts_and_examples(cli, flat, data, message):
    Path("labels.csv").write_bytes(data)
    before = contents(".")
    assert message in cli.refusal("prepare", flat, "--labels", "labels.csv")
    assert contents(".") == before


def test_numbers_are_mapped_densely_and_training_takes_the_file_too(cli, flat):
    Path("labels.csv").write_text("a,10\nb c,9\né,1\n", encoding="utf-8")
    cli.json("train-gan", flat, "--labels", "labels.csv", "--kimg", 0.004, *TINY_GAN)
    assert list(cli.json("prepare", flat, "--labels", "labels.csv")["classes"]) == ["1", "9", "10"]
    assert len(list(Path("data").iterdir())) == 1


def test_a_label_is_one_class_whatever_spaces_it_was_typed_with(cli, flat):
    Path("labels.csv").write_text("a,red fox\nb c,red\xa0fox\né,red  fox\n", encoding="utf-8")
    assert cli.json("prepare", flat, "--labels", "labels.csv")["classes"] == {"red fox": 3}


def test_float_vectors_in_dataset_json_are_refused(cli, flat):
    Path("flat/dataset.json").write_text('{"labels": [["a.png", [0.5, 0.5]]]}')
    assert "one integer an image" in cli.refusal("prepare", flat)


words = st.text('abé ,;"=|7', min_size=1, max_size=6).map(lambda text: " ".join(text.split())).filter(bool)
names = words.map(lambda text: f"<{text}>")  # no name is a list of others


@given(
    labels=st.dictionaries(words.map(lambda stem: f"{stem}.png"), names, min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    form=st.sampled_from(["NFC", "NFD"]),
    label_first=st.booleans(),
)
def test_whatever_a_csv_writer_writes_is_read_back(labels, delimiter, line_end, encoding, form, label_first):
    file, rows = io.StringIO(), [("file", "label"), *labels.items()]
    csv.writer(file, delimiter=delimiter, lineterminator=line_end).writerows(
        r[:: -1 if label_first else 1] for r in rows
    )
    pairs = label_file.parse(unicodedata.normalize(form, file.getvalue()).encode(encoding), "labels.csv")
    assert label_file.match(pairs, list(labels), "", "labels.csv", ()) == labels

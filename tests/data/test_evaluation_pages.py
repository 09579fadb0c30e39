import pytest

from ticrl.data.evaluation_pages import match_class_names


@pytest.mark.parametrize(
    ("label", "classes", "expected"),
    [
        ("Memo", ["memo", "Memo"], "Memo"),
        ("MEMO", ["memo", "Memo"], None),
        ("Tax_Form", ["tax form", "tax"], "tax form"),
        ("tax-form", ["Tax-Form", "tax form"], "Tax-Form"),
        ("-1", ["1"], None),
        ("1-2", ["12"], None),
    ],
)
def test_label_matches_only_an_unambiguous_class(label, classes, expected):
    assert match_class_names([label], classes).get(label) == expected

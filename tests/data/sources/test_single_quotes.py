"""Files whose quotes hide their separator."""

import pytest

from evalkit.data.sources.opening import open_table
from evalkit.data.sources.table import Wanted
from evalkit.errors import InputError

SINGLE = "shop|'Open late, as ever, today| come by.'"
PROSE = 'news|"Soon" is all, they say.'
PLAIN = ["rain|Wet, cold, grey, windy.", "sun|Warm, dry, still."]


def texts(tmp_path, lines, separator):
    path = tmp_path / "in.csv"
    path.write_text("\n".join(lines).replace("|", separator) + "\n")
    return [cells[0] for _, cells in open_table(path, Wanted(["1"], header=False)).rows]


@pytest.mark.parametrize("separator", [";", "|", "\t"])
@pytest.mark.parametrize("single", [SINGLE, "shop|'Open late, as ever, today'"])
def test_single_quotes_are_read_beside_text_that_opens_with_a_double_one(
    tmp_path, separator, single
):
    read = texts(tmp_path, [single, PLAIN[0], PROSE, PLAIN[1]], separator)
    assert read[0].strip("'") == single[6:-1].replace("|", separator)
    assert read[1:3] == ["Wet, cold, grey, windy.", '"Soon" is all, they say.']


@pytest.mark.parametrize("odd", [PROSE, "shop|'It's late, as ever| come by.'"])
def test_quotes_that_cannot_be_read_are_named_as_the_cause(tmp_path, odd):
    lines = ["a|One, two, three.", odd, *PLAIN, "b|Four, five, six."]
    with pytest.raises(InputError, match=r"quotes from line 2|line 2.* (single quotes|a quote)"):
        texts(tmp_path, lines, ";")

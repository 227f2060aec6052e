"""A label's probability among the allowed labels."""

import pytest

from evalkit.task.confidence import ConfidenceReader, Token

CARDS = ["card", "card_lost", "cash", "loan"]


def tokens(*parts):
    """A text is a certain token. A dict gives the alternatives, and the first is the token."""
    listed = [part if isinstance(part, dict) else {part: 1.0, "\n": 0.0} for part in parts]
    pairs = [[(as_bytes(text), p) for text, p in part.items()] for part in listed]
    return [Token(*alternatives[0], alternatives) for alternatives in pairs]


def as_bytes(text):
    return text if isinstance(text, bytes) else text.encode()


def confidence(values, *parts, path=("label",)):
    written = tokens(*parts)
    text = b"".join(token.text for token in written).decode()
    return ConfidenceReader.in_json(values, [path]).read(text, written).values[0]


@pytest.mark.parametrize(
    ("values", "parts", "expected"),
    [
        (CARDS, ['{"label": "', {"cash": 0.3, "loan": 0.1, "The": 0.6}, '"}'], 0.75),
        (CARDS, ['{"label": "', {"ca": 0.6, "loan": 0.2}, {"sh": 0.2, "rd": 0.2}, '"}'], 0.375),
        # A label that begins another is settled by its closing quote, however that is written.
        (CARDS, ['{"label":"', "card", {'"}': 0.3, '",': 0.3, "_": 0.2, "s": 0.2}], 0.75),
        (CARDS, ['{"label":', {' "cash': 0.4, '"cash': 0.2, ' "loan': 0.2, " [": 0.2}, '"}'], 0.75),
        (CARDS, ['{"label":', {' "': 0.5, '"': 0.5}, {"loan": 0.9, "cash": 0.1}, '"}'], 0.9),
        (CARDS, ['{"label": "', {"loan": 0.4, " cash": 0.4, "Cash": 0.2}, '"}'], 1),
        (CARDS, [{'{"label": "cash"}': 0.6, '{"label": "loan"}': 0.4}], 0.6),
        (
            CARDS,
            ['{"why": "\\"label\\": \\"cash\\"", "label": "', {"cash": 0.5, "l": 0.5}, '"}'],
            0.5,
        ),
        ([True, False], ['{"label":', {" true": 0.6, "true": 0.1, " false": 0.3}, "}"], 0.7),
        (
            [1, 2, 10],
            ['{"label": ', {"1": 0.8, "2": 0.2}, {"}": 0.5, "0": 0.25, "5": 0.25}],
            0.5333,
        ),
        (["a", None], ['{"label":', {" null": 0.6, ' "': 0.2}, "}"], 0.75),
        (["好", "坏"], ['{"label":"', b"\xe5", {b"\xa5": 0.6, b"\x9d": 0.4}, b"\xbd", '"}'], 0.6),
        (["é", "e"], ['{"label":"', {"\\u": 0.25, "e": 0.75}, "00e9", '"}'], 0.25),
    ],
)
def test_tokens_are_renormalised_over_the_allowed_labels(values, parts, expected):
    assert confidence(values, *parts) == pytest.approx(expected, abs=1e-4)


def test_a_nested_label_is_told_from_another_of_the_same_name():
    other, own = {"cash": 0.9, "loan": 0.1}, {"cash": 0.6, "loan": 0.4}
    parts = ['{"a": {"label": "', own, '"}, "b": {"label": "', other, '"}}']
    assert confidence(CARDS, *parts, path=("a", "label")) == pytest.approx(0.6)
    assert confidence(CARDS, *parts, path=("b", "label")) == pytest.approx(0.9)


def test_tokens_of_thinking_and_of_the_end_are_passed_over():
    thought = ['{"label": "', {"cash": 0.5, "loan": 0.5}, '"}', "</think>"]
    written = tokens(*thought, '{"label": "', {"cash": 0.8, "loan": 0.2}, '"}', "<|end|>")
    reader = ConfidenceReader.in_json(CARDS, [["label"]])
    assert reader.read('{"label": "cash"}', written) == ((0.8,), "")


def test_a_bare_label_is_found_whether_or_not_the_prefill_is_repeated():
    reader = ConfidenceReader(("cash", "loan"), prefill='{"label": "')
    for text in ("loan", '{"label": "loan'):
        assert reader.read(text, tokens({"loan": 0.3, "cash": 0.1})).values == (0.75,)


@pytest.mark.parametrize("end", ["<|im_end|>", ""])
def test_the_token_that_ends_a_bare_answer_counts_only_where_a_label_could_go_on(end):
    reader = ConfidenceReader(("1", "10", "2"))
    assert reader.read("2", tokens({"2": 0.6, "1": 0.4}, {end: 0.5, "0": 0.5})).values == (0.6,)
    assert reader.read("1", tokens({"1": 0.6, "2": 0.4}, {end: 0.5, "0": 0.5})).values == (0.3,)


def test_each_item_of_a_pack_has_its_own():
    reader = ConfidenceReader.in_json(CARDS, [["1"], ["2"], ["3"]])
    parts = ['{"1": "', {"cash": 0.6, "l": 0.4}, '", "2": "', {"cash": 0.9, "l": 0.1}, '"}']
    assert reader.read('{"1": "cash", "2": "cash"}', tokens(*parts)).values == (0.6, 0.9, None)


@pytest.mark.parametrize(
    "character",
    [
        [Token("卡".encode(), 0.99, [(b"\xa1", 0.99), (b"\xb7", 0.01)])],  # llama-server
        tokens({"": 0.5, "c": 0.5}, "卡"),  # vLLM
        tokens("\ufffd", "\ufffd"),  # Ollama
    ],
)
def test_a_character_of_several_tokens_gives_none(character):
    written = [*tokens('{"label": "'), *character, *tokens('"}')]
    found = ConfidenceReader.in_json(["卡", "现", "c"], [["label"]]).read(
        '{"label": "卡"}', written
    )
    assert (found.values, "several tokens" in found.problem) == ((None,), True)


def test_part_of_a_character_counts_as_another_label_where_one_begins_so():
    parts = ['{"label": "', {"c": 0.6, "": 0.4}, '"}']
    assert (confidence(["卡", "c"], *parts), confidence(["d", "c"], *parts)) == (0.6, 1)


FILLERS = [(b"x%d" % n, 0.04) for n in range(20)]


@pytest.mark.parametrize(
    ("token", "cause"),
    [
        (Token(b"cash", 1.0, []), "have no alternatives"),
        (Token(b"cash", 1.0, [(b"cash", 1.0), (b"loan", 1.0)]), "more than 1"),
        (Token(b"cash", 0.0, [(b"cash", 0.0), (b"loan", 0.5)]), "no probability"),
        (Token(b"cash", 0.01, FILLERS), "not among the alternatives"),
        (Token(b"cash", 0.02, [(b"cash", 0.02), *FILLERS[:4]]), "not among the alternatives"),
        (Token(b"loan", 0.5, [(b"loan", 0.5), (b"cash", 0.5)]), "have no log-probabilities"),
    ],
)
def test_it_is_absent_where_it_cannot_be_trusted(token, cause):
    written = [*tokens('{"label": "'), token, *tokens('"}')]
    found = ConfidenceReader.in_json(CARDS, [["label"]]).read('{"label": "cash"}', written)
    assert (found.values, cause in found.problem) == ((None,), True)


@pytest.mark.parametrize(
    "text", ["", "{", '["label"]', '{"label": "other"}', "7", '"label"', "[[]]"]
)
def test_an_answer_without_a_label_has_none(text):
    reader = ConfidenceReader.in_json(CARDS, [["label"]])
    assert reader.read(text, tokens(text or " ")).values == (None,)

"""The file of calibration text: as people save it, and what is wrong with it."""

import json

import pytest
import torch
import words
from falchion.torch._calibration.text import Text

LINES = words.lines(100)
RECORDS = [json.dumps({"text": line, "id": 7}) for line in LINES]
CHATS = [json.dumps({"messages": [{"role": "user", "content": line}]}) for line in LINES]
TOKENIZER = words.tokenizer()


@pytest.fixture
def samples(tmp_path):
    def of(data, name="a.txt", count=8, length=32, tokenizer=TOKENIZER):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return Text(tmp_path / name).samples(tokenizer, count, length)

    return of


@pytest.mark.parametrize("lines", [LINES, RECORDS, CHATS])
@pytest.mark.parametrize(
    ("start", "end"), [("\ufeff", "\n"), ("", "\r\n"), ("", "\r"), ("\n\n", " \n\t\n\n"), ("\ufeff", "\r\n\ufeff")]
)
def test_text_as_people_save_it(samples, lines, start, end):
    clean = samples("\n".join(lines))
    assert all(map(torch.equal, samples(start + end.join(lines) + end), clean))
    assert clean.calibration.shape == (8, 32) and clean.held_out.shape == (1, 32) and clean.calibration.min() >= 3


def test_records_chats_and_strings_give_the_same_samples(samples):
    expected = samples("\n".join(RECORDS))
    assert all(map(torch.equal, samples("\n".join(CHATS)), expected))
    assert all(map(torch.equal, Text(line + "\r\n\r\n" for line in LINES).samples(TOKENIZER, 8, 32), expected))


def test_samples_start_and_documents_end_as_the_tokenizer_says(samples):
    rows = samples("\n".join(RECORDS), tokenizer=words.tokenizer(bos_token="<s>", eos_token="</s>")).calibration
    assert (rows[:, 0] == 1).all() and (rows[:, 1:] != 1).all()
    assert (rows[0] == 2).nonzero().flatten().diff().unique().tolist() == [11]


def test_samples_come_from_all_over_the_text_and_none_is_both_kinds():
    class Numbers:
        eos_token_id = None

        def encode(self, text, **_):
            return [int(word, 16) for word in text.split()]

    calibration, held_out = Text([" ".join(f"{i:x}" for i in range(100_000))]).samples(Numbers(), 16, 512)
    assert (calibration.shape, held_out.shape) == ((16, 512), (2, 512))
    assert len(torch.cat((calibration, held_out)).unique()) == 18 * 512
    assert calibration.min() < 30_000 and calibration.max() > 70_000


def test_a_short_text_gives_fewer_and_shorter_samples(samples):
    assert [each.shape for each in samples("\n".join(LINES), count=128, length=2048)] == [(7, 125), (1, 125)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "line 1: there is no text"),
        ("\ufeff\r\n  \r\n", "line 1: there is no text"),
        ("w3 w4\n\nw5\n", "line 3: the text ends after 3 tokens, but calibration needs at least 512"),
        (b"w3\r\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("w3 w4".encode("utf-16"), "line 1: this is not UTF-8"),
        ("w3 w4".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ('{"text": "w3"}\n\n{"text": "w4', "line 3: .* not JSON: Unterminated string .*column 10"),
        ('{"text": "w3"}\nw4', "line 2: each line must be one JSON object"),
        ('{"text": ' + "[" * 100_000, "line 1: each line must be one JSON object"),
        ('{"text": "w3"}\n["w4"]', 'line 2: each line must be an object with a string "text"'),
        ('{"prompt": "w3"}', 'line 1: each line must be an object with a string "text"'),
        ('{"text": 3}', 'line 1: each line must be an object with a string "text"'),
        ('{"text": "\\ud83d"}', "line 1: .* is half of a character"),
        ('{"messages": [{"from": "human"}]}', 'line 1: "messages" must be a list of objects'),
        ('\n{"messages": [{"role": "odd", "content": ""}]}', "line 2: .* refuses these messages: no such role"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_an_error_names_the_line(samples, data, message):
    with pytest.raises(ValueError, match=f"a.txt, {message}"):
        samples(data)


def test_other_errors(samples, tmp_path):
    with pytest.raises(ValueError, match="line 1: each line must be one JSON object"):
        samples(json.dumps([{"text": line} for line in LINES], indent=1), "a.json")
    with pytest.raises(ValueError, match=r"line \d+: the model has no chat template"):
        samples("\n".join(CHATS), tokenizer=words.tokenizer(chat_template=None))
    with pytest.raises(ValueError, match="item 2: this is int, but the first is a string"):
        Text(["w3", 4])
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="huge is over 1 GiB"):
        Text(tmp_path / "huge")

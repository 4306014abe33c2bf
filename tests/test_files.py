import pytest

from kvsim import InputError
from kvsim.util.files import atomic_path, read_text, write_atomically
from kvsim.util.limits import MAX_TEXT_BYTES


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_in_any_encoding(tmp_path, encoding, ending):
    (tmp_path / "a").write_bytes(f"size = 5 €{ending}café{ending}".encode(encoding))
    assert read_text(tmp_path / "a") == "size = 5 €\ncafé\n"


@pytest.mark.parametrize("word", ["", "é", "µs", "5€", "Größe", "\x1b[0m½", "\xa0", "…"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be", "cp1252"])
def test_no_text_is_taken_for_another_encoding(tmp_path, word, encoding):
    for text in (f"# {word}\n", f"a,{word}, {word} ", f"{'a = 1 ' * 500}{word}"):
        (tmp_path / "a").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a") == text


def test_what_is_not_a_small_text(tmp_path):
    (tmp_path / "binary").write_bytes(b"PK\3\4\0\0")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(4 * MAX_TEXT_BYTES)
    for name, words in {
        "binary": "not a text file",
        "huge": "over the limit",
        "absent": "cannot be read",
    }.items():
        with pytest.raises(InputError, match=f"{name}: .*{words}"):
            read_text(tmp_path / name)


def test_an_interrupted_write_changes_nothing(tmp_path):
    path = tmp_path / "new" / "a.csv"
    write_atomically(path, "earlier")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "earlier"


def test_a_folder_is_not_replaced(tmp_path):
    with pytest.raises(InputError, match="not an ordinary file"):
        write_atomically(tmp_path, "text")

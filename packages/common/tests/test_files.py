import pytest

from pt2_common.files import replacing, write_atomic


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    path = tmp_path / "a" / "b.txt"
    write_atomic(path, "old")
    with pytest.raises(OSError, match="disk full"), replacing(path) as temporary:
        temporary.write_text("half")
        raise OSError("disk full")
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_text_is_utf8_even_with_a_lone_surrogate(tmp_path):
    write_atomic(tmp_path / "a", "é\udc80")
    assert (tmp_path / "a").read_bytes() == "é\\udc80".encode()

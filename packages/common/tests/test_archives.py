import json
import zipfile

import pytest

from pt2_common.archives import ArchiveError, check_nesting, check_zip

LIMITS = {"max_bytes": 10**8, "max_members": 100}


def zip_of(tmp_path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return tmp_path / "a.zip"


@pytest.mark.parametrize(
    ("name", "exact", "message"),
    [
        ("max_bytes", 16, "unpacks to more than the limit"),
        ("max_members", 2, "more than the limit of 1 members"),
        ("max_json_bytes", 6, "'m/a.json' is over the limit"),
        ("max_json_depth", 3, "'m/a.json' is nested deeper than the limit of 2"),
    ],
)
def test_each_limit_is_exact(tmp_path, name, exact, message):
    path = zip_of(tmp_path, {"m/a.json": "[[[]]]", "m/data": "[" * 10})
    check_zip(path, **{**LIMITS, name: exact})
    with pytest.raises(ArchiveError, match=message):
        check_zip(path, **{**LIMITS, name: exact - 1})


def test_a_large_member_is_streamed(tmp_path, peak_memory):
    path = zip_of(tmp_path, {"a.json": b" " * 50_000_000})
    assert peak_memory(lambda: check_zip(path, **LIMITS, max_json_depth=1)) < 10**7


def test_members_are_counted_before_they_are_listed(tmp_path, peak_memory):
    path = zip_of(tmp_path, dict.fromkeys(map(str, range(10_000)), ""), zipfile.ZIP_STORED)

    def refuse():
        with pytest.raises(ArchiveError, match="100 members"):
            check_zip(path, **LIMITS)

    assert peak_memory(refuse) < 10**6


def test_a_zip_inside_counts_as_one_member(tmp_path):
    inner = zip_of(tmp_path, dict.fromkeys(map(str, range(200)), "")).read_bytes()
    check_zip(zip_of(tmp_path, {"inputs.pt": inner}, zipfile.ZIP_STORED), **LIMITS)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_no_changed_byte_gives_other_content_or_another_error(tmp_path, method):
    path = zip_of(tmp_path, {"weight": b"0123456789"}, method)
    whole, refused = path.read_bytes(), 0
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0xFF]) + whole[index + 1 :])
        try:
            check_zip(path, **LIMITS)
        except ArchiveError:
            refused += 1
        else:
            with zipfile.ZipFile(path) as archive:
                assert [archive.read(name) for name in archive.namelist()] == [b"0123456789"]
    assert refused >= 10


def test_a_cut_off_file_and_an_unbounded_method_are_refused(tmp_path):
    path = zip_of(tmp_path, {"a": "text"}, zipfile.ZIP_BZIP2)
    with pytest.raises(ArchiveError, match="other than deflate"):
        check_zip(path, **LIMITS)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ArchiveError, match="cut off or damaged"):
        check_zip(path, **LIMITS)


@pytest.mark.parametrize("step", [1, 2, 3, 1000])
def test_nesting_ignores_strings_wherever_the_chunks_end(step):
    text = json.dumps({'[["': ["\\", '\\"{{{', "]]]\n", {"a": 1}], "b": []}).encode()
    chunks = [text[start : start + step] for start in range(0, len(text), step)]
    check_nesting(chunks, 3, "a.json")
    with pytest.raises(ArchiveError, match="nested deeper"):
        check_nesting(chunks, 2, "a.json")


@pytest.mark.parametrize(("name", "exact"), [("max_bytes", 3000), ("max_members", 4)])
def test_a_zip_inside_a_file_from_torch_counts(tmp_path, name, exact):
    inner = zip_of(tmp_path, dict.fromkeys("abc", " " * 1000)).read_bytes()
    path = zip_of(tmp_path, {"inputs.pt": inner}, zipfile.ZIP_STORED)
    check_zip(path, **{**LIMITS, name: exact - 1})
    check_zip(path, **{**LIMITS, name: exact}, from_torch=True)
    with pytest.raises(ArchiveError, match=r"a\.zip .* more than the limit"):
        check_zip(path, **{**LIMITS, name: exact - 1}, from_torch=True)


def test_a_tensor_that_starts_like_a_zip_is_none(tmp_path):
    check_zip(zip_of(tmp_path, {"weight": b"PK\x03\x04 and so on"}), **LIMITS, from_torch=True)

"""Downloads from a server on loopback."""

import hashlib
import io
import pickle
import subprocess
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from server import make_zip_archive, serve_corpus

from helpers import BIN, make_tones, open_dataset
from semibreve import SemibreveError
from semibreve.data.copies import RECEIPT, fetch_corpus


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("semibreve.data.download.INITIAL_BACKOFF_SECONDS", 0.001)


@pytest.fixture
def archive(tmp_path):
    return make_zip_archive(make_tones(tmp_path / "tones-abc123"))


def make_tar_archive(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type = tarfile.SYMTYPE
                member.linkname = content
                content = b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "script",
    [[], ["wrong content type"], ["redirect"], [503, 429], ["disconnect"] * 8, ["disconnect", "ignore range"]],
    ids=str,
)
def test_a_download_completes_despite_server_faults(archive, script):
    with serve_corpus(archive, script) as server:
        planned = open_dataset("served")
        fetch_corpus("served")
    assert (open_dataset("served").key, len(open_dataset("served").clip_index.clips)) == (planned.key, 30)
    assert not list(Path("data").rglob("archive*"))
    assert server.sent_bytes <= (2 if "ignore range" in script else 1) * len(archive)


def test_user_agent_has_the_package_name_and_version(archive):
    with serve_corpus(archive, ["redirect", "disconnect"]) as server:
        fetch_corpus("served")
    assert server.user_agents == [f"semibreve/{version('semibreve')}"] * 3


def test_an_html_response_is_reported_and_keeps_the_partial_download(archive):
    with serve_corpus(archive, ["disconnect", "html page"]) as server:
        with pytest.raises(SemibreveError, match=f"{server.url} returned an HTML page, not an archive"):
            fetch_corpus("served")
        fetch_corpus("served")
    assert server.sent_bytes == len(archive)


def test_a_tar_without_a_top_level_directory_is_extracted(tmp_path):
    root = make_tones(tmp_path / "source")
    with serve_corpus(
        make_tar_archive({f"./{path.relative_to(root)}": path.read_bytes() for path in root.rglob("*.wav")})
    ):
        fetch_corpus("served")
    assert len(open_dataset("served").clip_index.clips) == 30


def test_a_failed_download_is_resumed_by_the_next_call(archive):
    with serve_corpus(archive, ["disconnect", *[500] * 5]) as server:
        with pytest.raises(SemibreveError, match="500"):
            fetch_corpus("served")
        assert open_dataset("served").clip_index is None
        fetch_corpus("served")
    assert server.sent_bytes == len(archive)


@pytest.mark.parametrize(
    ("script", "checksum", "message"),
    [([404], None, "404"), ([], "md5:" + hashlib.md5(b"other").hexdigest(), "checksum")],
)
def test_a_download_error_reports_the_url_and_the_manual_workaround(archive, script, checksum, message):
    with serve_corpus(archive, script, checksum) as server, pytest.raises(SemibreveError) as raised:
        fetch_corpus("served")
    assert all(
        fragment in str(raised.value) for fragment in (server.url, message, "named Served in data/", "SEMIBREVE_DATA")
    )
    assert open_dataset("served").clip_index is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Sign in</html>", "returned an HTML page"),
        (b"neither zip nor tar", "corrupt"),
        (make_tar_archive({"../../../../escaped": b"x"}), "outside"),
        (make_tar_archive({"link": "../../../..", "link/escaped": b"x"}), "unsafe"),
        (make_tar_archive({"top/low/0.wav": b"x"}), "29 of 30 listed files are missing"),
        (make_tar_archive({"large": bytes(2_000_000)}), "exceeds the limit"),
    ],
    ids=["page", "corrupt", "parent", "link", "incomplete", "large"],
)
def test_an_invalid_archive_leaves_no_files(content, message, monkeypatch, tmp_path):
    monkeypatch.setattr("semibreve.data.download.MAX_BYTES", 1_000_000)
    with serve_corpus(content), pytest.raises(SemibreveError, match=message):
        fetch_corpus("served")
    assert [path.name for path in Path("data").rglob("*") if path.is_file()] in ([], [".lock"])
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    "content", [b"", b'{"0123456789abcdef": "01', b"\xff\x80{", b"null"], ids=["empty", "truncated", "binary", "null"]
)
def test_a_malformed_receipt_counts_as_no_receipt(archive, content):
    with serve_corpus(archive):
        fetch_corpus("served")
    assert open_dataset("served").verification == "official"
    receipt_path = Path("data/Served", RECEIPT)
    receipt_path.unlink()
    expected = open_dataset("served")
    assert expected.verification == "unverified"
    receipt_path.write_bytes(content)
    assert open_dataset("served") == expected


def test_a_pickled_dataset_omits_its_clip_index_and_reloads_it(archive):
    with serve_corpus(archive):
        fetch_corpus("served")
    dataset = open_dataset("served")
    restored = pickle.loads(pickle.dumps(dataset))
    assert restored.clip_index is None
    assert restored.load_clip_index() == dataset.clip_index


def test_concurrent_processes_download_once(archive):
    with serve_corpus(archive, ["slow"]) as server:
        command = [BIN / "python", "-c", "from semibreve.data.copies import fetch_corpus; fetch_corpus('served')"]
        assert [process.wait() for process in [subprocess.Popen(command) for _ in range(3)]] == [0, 0, 0]
    assert server.sent_bytes == len(archive)


def test_esc10_in_the_github_archive_layout_is_official(real_data, monkeypatch):
    monkeypatch.delenv("SEMIBREVE_DATA")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zip_file:
        for path in (real_data / "ESC-10").rglob("*.*"):
            zip_file.writestr(f"ESC-10-553c8f1/{path.relative_to(real_data / 'ESC-10')}", path.read_bytes())
    with serve_corpus(buffer.getvalue(), ["redirect", "disconnect"]) as server:
        Path("datasets/mirror.py").write_text(
            "from semibreve import Archive\nfrom .esc10 import ESC10\n"
            f"class Mirror(ESC10):\n    archive = Archive({server.url!r})\n"
        )
        fetch_corpus("mirror")
    assert (open_dataset("esc10").verification, len(open_dataset("esc10").clip_index.clips)) == ("official", 400)

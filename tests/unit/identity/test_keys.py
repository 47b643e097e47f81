"""The signing keys' files, and which key signs and is published when."""

import concurrent.futures
import json
import shutil

import pytest

from ovn_metadata.cmd import main
from ovn_metadata.errors import InputError
from ovn_metadata.identity import issuer, keys

NOW = 4_000_000_000


@pytest.fixture
def directory(tmp_path):
    made = keys.KeyDirectory(tmp_path / "state")
    made.ensure_first()
    return made


def test_issuers_that_start_at_once_share_one_private_key(tmp_path):
    def start(_):
        directory = keys.KeyDirectory(tmp_path)
        directory.ensure_first()
        return tuple(key.id for key in directory.read())

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        [ids] = set(pool.map(start, range(3)))
    [file] = (tmp_path / "issuer").iterdir()
    assert len(ids) == 1 and json.loads(file.read_text())["format"] == 1
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_key_is_in_every_cache_before_it_signs_and_until_its_tokens_expire(directory):
    directory.rotate(NOW, 3600)
    ring = directory.rotate(NOW + 1000, 3600)
    signers = []
    for now in range(NOW - 500, NOW + 10000, 50):
        signers.append(key := keys.signer(ring, now))
        assert key is ring[0] or now >= NOW + issuer.CACHE_S
        for fetched in (now - issuer.CACHE_S, now + issuer.LIFETIME_S):
            assert key in keys.published(ring, fetched)
    assert [*dict.fromkeys(key.id for key in signers)] == [key.id for key in ring]
    assert keys.published(ring, NOW + 10000) == ring[2:]
    assert directory.rotate(NOW + 10000, 3600)[:-1] == ring[2:]


def test_a_key_that_signs_at_once_is_not_displaced_by_one_that_was_waiting(directory):
    directory.rotate(NOW, 3600)
    ring = directory.rotate(NOW + 1, 0)
    assert {keys.signer(ring, now).id for now in (NOW + 1, NOW + 4000)} == {ring[2].id}


def test_of_several_issuers_one_rotates_when_it_is_due(directory):
    [first] = directory.read()
    ends_at = first.signs_from + keys.FIRST_LIFETIME_S
    due_at = ends_at - keys.SIGN_AFTER_S
    assert not directory.rotate_if_due(due_at - 1)
    twins = [keys.KeyDirectory(directory.path.parent) for _ in range(3)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(lambda each: each.rotate_if_due(due_at), twins)) == 1
    _, second = directory.read()
    assert (second.signs_from, second.lifetime_s) == (ends_at, keys.FIRST_LIFETIME_S)


def test_keys_of_an_earlier_release_are_not_rotated_unasked(directory):
    """They may be copies, and then each issuer would make a key of its own."""
    fields = json.loads((file := directory.path / "key-1.json").read_text())
    del fields["lifetime"]
    file.write_text(json.dumps(fields))
    directory.rotate(NOW, 0)
    assert not directory.rotate_if_due(2 * NOW)


def test_a_copy_of_the_files_is_the_same_keys(directory, tmp_path):
    shutil.copytree(directory.path, tmp_path / "other/issuer")
    [copy], [key] = keys.KeyDirectory(tmp_path / "other").read(), directory.read()
    assert copy.jwk == key.jwk and set(key.jwk) == {"kid", "use", "alg", "kty", "n", "e"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "damaged"),
        (b"[]", "damaged"),
        (b'{"format": 1, "signs_from": 0, "private_key": "secret"}', "damaged"),
        (b'{"format": 2}', "has format 2"),
    ],
)
def test_a_bad_file_is_named_and_never_replaced(tmp_path, content, cause):
    directory = keys.KeyDirectory(tmp_path)
    directory.path.mkdir()
    (file := directory.path / "key-1.json").write_bytes(content)
    directory.ensure_first()
    with pytest.raises(InputError, match=f"key-1.json: it .*{cause}") as raised:
        directory.rotate(NOW, 0)
    assert "secret" not in str(raised.value) and file.read_bytes() == content
    assert directory.read(on_damage=(problems := []).append) == [] and len(problems) == 1


def test_rotate_reports_the_keys_and_needs_a_first(directory, tmp_path, capsys):
    config = tmp_path / "issuer.conf"
    command = [f"--config-file={config}", "issuer", "rotate", "--format=json"]
    config.write_text(f"[DEFAULT]\nstate_path = {tmp_path}/typo\n")
    assert main.main(command) == 2 and "there is no key in" in capsys.readouterr().err
    config.write_text(f"[DEFAULT]\nstate_path = {directory.path.parent}\n")
    assert main.main(command) == 0
    rows = json.loads(capsys.readouterr().out)["keys"]
    assert [row["state"] for row in rows] == ["signing", "next"]
    assert [row["id"] for row in rows] == [key.id for key in directory.read()]


def test_keys_shows_the_schedule_that_rotate_sets(directory, tmp_path, capsys):
    def run(*arguments):
        assert main.main([f"--config-file={config}", "issuer", *arguments]) == 0
        return capsys.readouterr().out

    config = tmp_path / "issuer.conf"
    config.write_text(f"[DEFAULT]\nstate_path = {directory.path.parent}\n")
    assert "A further key is due at" in run("keys")
    run("rotate", "--sign-after=0", "--every=0")
    found = json.loads(run("keys", "--format=json"))
    assert [row["state"] for row in found["keys"]] == ["retiring", "signing"]
    assert found["next_rotation"] is None


def test_serve_prints_no_result_and_so_takes_no_format(capsys):
    flags = [f"--{name}=x" for name in ("listen", "url", "tls-cert", "tls-key", "tls-client-ca")]
    with pytest.raises(SystemExit) as exited:
        main.main(["issuer", "serve", *flags, "--format=json"])
    assert exited.value.code == 2
    assert "unrecognized arguments: --format=json" in capsys.readouterr().err

"""Reading a licence from a model card, and writing a card that the Hub accepts."""

import json
import re
import shutil
import sys

import pytest

import shardprep
from shardprep.shards.manifest import seal
from support.hub import LFS, Reply, error_of
from support.processes import TESTS, cli, run

RELEASED = TESTS / "released"
LINK = "https://example.org/terms#use"


def with_card(card, tmp_path):
    source = shutil.copytree(RELEASED / "source", tmp_path / "source")
    (source / "README.md").write_bytes(card if isinstance(card, bytes) else card.encode())
    return source


def licence_noted(card, tmp_path):
    shards = shardprep.split(with_card(card, tmp_path), 2, tmp_path / "shards")
    return json.loads((shards / "shardprep.json").read_text())["licence"]


CARDS = {
    "folded": (f"---\nlicense_link: >-\n  {LINK}\n---\n", {"license_link": LINK}),
    "comment": ("---\nlicense: mit # see below\n---\n", {"license": "mit"}),
    "list": ("---\nlicense:\n- mit\n- other\n---\n", {"license": "[mit, other]"}),
    "list of one": ('---\nlicense: ["mit"]\n---', {"license": "mit"}),
    "apostrophe": ("---\nlicense_name: bob's\n---\n", {"license_name": "bob's"}),
    "empty": ("---\nlicense:\nlanguage: en\nlicense_link: null\n---\n", {}),
    "mapping": ("---\nlicense:\n  name: mit\n---\n", {}),
    "alias": ("---\nx: &x mit\n'license': *x\nday: 2024-13-45\n---\n", {"license": "mit"}),
    "in a text": ("---\nprompt: 'Agree to\nlicense: mit'\n---\n", {}),
    "windows": ("---\r\nlicense: mit\r\n---\r\n".encode("utf-16"), {"license": "mit"}),
    "byte-order mark": (b"\xef\xbb\xbf\n---\nlicense: mit\n--- \n\xff", {"license": "mit"}),
    "large pictures": ("---\nlicense: mit\n---\n" + "A" * 9_000_000, {"license": "mit"}),
    "no front matter": ("# Model\n---\nlicense: mit\n---\n", {}),
    "empty front matter": ("---\n---\nlicense: mit\n---\n", {}),
}
UNREADABLE = {
    "unclosed": "---\nlicense: mit\n\n# Model\n----------\n",
    "unclosed and blank": "---" + "\n" * 500_000 + "license: mit",
    "not YAML": "---\nlicense: x: [y\n---\n",
    "not a mapping": "---\n- license\n---\n",
    "deep": "---\nlicense: " + "[" * 100_000 + "\n---\n",
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", CARDS)
def test_the_licence_is_read_as_yaml(name, tmp_path, capsys):
    card, licence = CARDS[name]
    assert licence_noted(card, tmp_path) == licence
    assert "front matter" not in capsys.readouterr().err


@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_front_matter_gives_a_warning(name, tmp_path, capsys):
    assert licence_noted(UNREADABLE[name], tmp_path) == {}
    assert "so no licence is noted" in capsys.readouterr().err


def test_the_card_carries_a_list_of_licences_and_its_base_model(hub, tmp_path):
    card = f"---\nlicense:\n  - mit\n  - other\nlicense_link: >-\n  {LINK}\n---\n"
    hub.publish("org/model", with_card(card, tmp_path))
    options = ["--model", "org/model", "--tp", 2, "--push", "org/shards"]
    cli("split", *options, cwd=tmp_path, env=hub.environment(tmp_path / "home"))
    assert hub.card_of("org/shards")[0] == {
        "license": ["mit", "other"],
        "license_link": LINK,
        "base_model": "org/model",
        "base_model_relation": "quantized",
        "tags": ["deepspeed", "shardprep"],
    }


# What 0.1 wrote in manifests, and what the card's metadata should then hold.
MISREAD = {
    "folded": ({"license": "other", "license_link": ">-"}, {"license": "other"}),
    "comment": ({"license": "mit # see below"}, {"license": "mit"}),
    "list": ({"license": "[mit, other]"}, {"license": ["mit", "other"]}),
    "empty": ({"license": "language: en", "license_name": "x"}, {"license_name": "x"}),
}


def test_shards_with_a_misread_licence_can_be_pushed(hub, tmp_path):
    for name, (licence, _) in MISREAD.items():
        path = shutil.copytree(RELEASED / "format-1", tmp_path / name) / "shardprep.json"
        body = path.read_text().rpartition('"checksum"')[0]
        body = re.sub(r'"licence": \{.*?\}', f'"licence": {json.dumps(licence)}', body, flags=re.S)
        path.write_bytes(seal(body.encode()))
    commands = {name: ["push", tmp_path / name, f"org/{name}"] for name in MISREAD}
    # The stand-in for Xet is a local database, which only one process can have open.
    results = hub.run_all(commands, tmp_path / "homes", **LFS)
    for name, (_, metadata) in MISREAD.items():
        assert hub.card_of(f"org/{name}")[0] == {**metadata, "tags": ["deepspeed", "shardprep"]}
    assert 'HTTP 400: "license" must match' in results["empty"].stderr
    assert "`language: en`" in hub.card_of("org/empty")[1]


def test_a_card_that_the_hub_rejects_stops_the_push_before_the_upload(hub, tmp_path):
    rejection = Reply(400, {"errors": [{"message": "tags are closed"}]})
    hub.interfere = lambda request: rejection if "validate-yaml" in request.path else None
    env, shards = hub.environment(tmp_path / "home"), RELEASED / "format-1"
    assert "tags are closed" in error_of(cli("push", shards, "org/shards", status=1, env=env))
    assert not hub.shards_in("org/shards") and not hub.xet.chunk_files()

    check = "Upload('org/shards').check(Origin('model'), {})"
    imports = "from shardprep.publish.upload import Origin, Upload"
    assert "tags are closed" in run([sys.executable, "-c", f"{imports}; {check}"], 1, env).stderr

    run([sys.executable, "-m", "huggingface_hub.cli.hf", "upload", "org/shards", shards], env=env)
    cli("verify", "org/shards", env=env)

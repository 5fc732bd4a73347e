"""Pushes that are refused, break off, or meet something else in the repo."""

import re
import shutil
import sys

import pytest

import shardprep
from support.hub import LFS, PAGE, Reply, error_of, refusal
from support.models import folder_bytes
from support.processes import TESTS, cli, run
from support.xet import xet_grant

OLD, NEW = TESTS / "released/format-1", TESTS / "released/format-1-int8"
QUOTA = "Private repository storage limit reached, please upgrade your plan"


@pytest.mark.parametrize("transport", [{}, LFS], ids=["xet", "lfs"])
def test_a_forced_push_that_fails_says_why_and_leaves_the_old_shards(transport, hub, tmp_path):
    cases = {  # which requests, their reply, and what the message must say
        "quota": ("xet-write|/lfs/", refusal(403, QUOTA), f"HTTP 403: {QUOTA}\\). Put that right"),
        "secret": (
            "/commit/",
            refusal(400, "A file has a secret"),
            "HTTP 400: A file has a secret",
        ),
    }
    if transport:
        errors = [{"oid": "0", "size": 1, "error": {"code": 422, "message": "Too large"}}]
        cases["object"] = ("/lfs/", Reply(200, {"objects": errors}), "Too large")
    else:
        cases["storage"] = ("xet-write", Reply(*xet_grant(hub.cdn)), "403 Forbidden.*DISABLE_XET")
        cases["token-page"] = ("xet-write", PAGE, "A transfer for org/token-page failed")
        cases["page"] = ("/preupload/", PAGE, "not the Hub's")

    def interfere(request):
        if request.on_cdn:
            return None if transport else 403
        named = re.search(r"/org/([\w-]+)", request.path)
        return cases[named[1]][1] if named and re.search(cases[named[1]][0], request.path) else None

    for name in cases:
        hub.publish(f"org/{name}", OLD)
    hub.interfere = interfere
    commands = {name: ["push", NEW, f"org/{name}", "--force"] for name in cases}
    settings = {"HF_XET_CLIENT_RETRY_BASE_DELAY": "10ms", **transport}  # else six minutes of it
    for name, result in hub.run_all(commands, tmp_path, status=1, **settings).items():
        assert re.search(cases[name][2], error_of(result)), (name, result.stderr)
        assert hub.shards_in(f"org/{name}") == folder_bytes(OLD)

    hub.interfere = lambda request: None
    cli(*commands["quota"], env=hub.environment(tmp_path / "quota", **transport))
    assert hub.shards_in("org/quota") == folder_bytes(NEW)
    assert len(hub.repos["org/quota"].commits) == 2


@pytest.mark.oldest
def test_a_forced_push_survives_a_gitignore_and_a_lost_reply(hub, tmp_path):
    hub.publish("org/shards", OLD)
    hub.repos["org/shards"].files()[".gitignore"] = b"*.safetensors\n"
    faults = iter(["drop"])
    hub.interfere = lambda request: next(faults, None) if "/commit/" in request.path else None
    cli("push", NEW, "org/shards", "--force", env=hub.environment(tmp_path))
    assert hub.shards_in("org/shards") == folder_bytes(NEW)


def test_a_push_to_a_new_branch_that_fails_needs_no_force_to_go_on(hub, tmp_path):
    hub.publish("org/shards", OLD)
    hub.interfere = lambda request: refusal(403, QUOTA) if "xet-write" in request.path else None
    command, env = ["push", NEW, "org/shards", "--branch", "tp3/int8"], hub.environment(tmp_path)
    assert QUOTA in error_of(cli(*command, status=1, env=env))
    hub.interfere = lambda request: None
    cli(*command, env=env)
    assert hub.shards_in("org/shards", "tp3/int8") == folder_bytes(NEW)
    assert hub.shards_in("org/shards") == folder_bytes(OLD)


def test_a_changed_part_of_the_same_size_is_noticed(hub, tmp_path):
    hub.publish("org/shards", OLD)
    files, name = hub.repos["org/shards"].files(), "rank-01/part-00000.safetensors"
    files[name] = files[name][::-1]
    command, env = ["push", OLD, "org/shards"], hub.environment(tmp_path)
    assert name in error_of(cli(*command, status=1, env=env))
    cli(*command, "--force", env=env)
    assert hub.shards_in("org/shards") == folder_bytes(OLD)


@pytest.mark.oldest
def test_a_push_does_not_wait_for_ever(hub, tmp_path):
    faults = iter(["hang"])
    hub.interfere = lambda request: next(faults, None) if "/create" in request.path else None
    # The client takes this setting from the environment only in whole seconds.
    script = "import huggingface_hub.constants as c, shardprep.cli as s"
    script += "; c.HF_HUB_DOWNLOAD_TIMEOUT = 0.3; s.main()"
    run([sys.executable, "-c", script, "push", OLD, "org/shards"], env=hub.environment(tmp_path))
    assert next(faults, None) is None and hub.shards_in("org/shards") == folder_bytes(OLD)


def test_an_existing_repo_is_said_to_keep_its_visibility(hub, tmp_path):
    hub.publish("org/private", OLD, private=True)
    hub.publish("org/public", OLD)
    commands = {
        "private": ["push", OLD, "org/private", "--public"],
        "public": ["push", OLD, "org/public"],
        "new": ["push", OLD, "org/new", "--public"],
    }
    results = hub.run_all(commands, tmp_path)
    said = {name: re.findall(r"stays (\w+)", result.stderr) for name, result in results.items()}
    assert said == {"private": ["private"], "public": ["public"], "new": []}


MEASURED_PUSH = """
import sys, tracemalloc, shardprep.commands.push as command
tracemalloc.start()
command.push(sys.argv[1], "org/shards")
print(tracemalloc.get_traced_memory()[1])
"""


def test_a_large_side_file_is_not_read_into_memory(hub, tmp_path):
    source = shutil.copytree(TESTS / "released/source", tmp_path / "source")
    (source / "tokenizer.model").write_bytes(bytes(60_000_000))
    shards = shardprep.split(source, 2, tmp_path / "shards")
    peak = run([sys.executable, "-c", MEASURED_PUSH, shards], env=hub.environment(tmp_path)).stdout
    assert int(peak) < 30_000_000 and hub.shards_in("org/shards") == folder_bytes(shards)

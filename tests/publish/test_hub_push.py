"""Pushing shards, and loading them back, through the real client and a loopback server."""

import ast
import re
import shutil
import threading

import pytest
import torch

import shardprep
from shardprep.shards.compression import HEADER_BYTES
from support.disk import flip
from support.hub import LFS
from support.models import folder_bytes, logits_of, plain_model, relative_error, save_tokenizer
from support.processes import SHARDPREP, cli, finish, free_port, start, torchrun
from support.shell import engines_arguments

REPO = "org/shards"


@pytest.fixture
def push(hub, tmp_path):
    def run(shards, *options, status=0, **settings):
        env = hub.environment(tmp_path / "home", **settings)
        return cli("push", shards, REPO, *options, status=status, env=env)

    return run


def pushed(hub, branch="main"):
    return hub.shards_in(REPO, branch)


def card_parts(hub, branch="main"):
    metadata, body = hub.card_of(REPO, branch)
    return metadata, body, re.search(r"(`{3,})python\n(.*?)\1\n", body, re.DOTALL)[2]


# A time-out far shorter than the slow download below, for the group that the script makes.
BEFORE_SNIPPET = """
import datetime, os, sys, torch
from support.models import logits_of
torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
torch.distributed.barrier()
torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=4))
"""
AFTER_SNIPPET = """
torch.save(logits_of(engine.module), os.environ["HF_HOME"] + "/logits.pt")
"""


def test_split_push_and_load_by_the_cards_own_snippet(hub, tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    save_tokenizer(source)
    (source / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (source / "LICENSE").write_text("The terms.")
    hub.publish("org/model", source)
    options = ["--model", "org/model", "--tp", 2, "--push", REPO]
    cli("split", *options, cwd=tmp_path, env=hub.environment(tmp_path / "home"))

    repo = hub.repos[REPO]
    assert repo.private and pushed(hub) == folder_bytes(tmp_path / "model-tp2")
    assert ["shardprep.json" in files for files in repo.commits.values()] == [False, False, True]
    metadata, body, snippet = card_parts(hub)
    assert (metadata["base_model"], metadata["license"]) == ("org/model", "apache-2.0")
    assert "size: 2" in body and "float32" in body and "per rank: 1.1 MB" in body
    assert repo.files()["LICENSE"] == b"The terms."

    def slow_for_rank_one(request):
        if request.on_cdn and "rank-01" in request.path:
            repo.commit({"config.json": b"the branch has moved on"})
            hub.closing.wait(6)

    hub.interfere, commit = slow_for_rank_one, repo.refs["main"]
    (tmp_path / "script.py").write_text(BEFORE_SNIPPET + snippet + AFTER_SNIPPET)
    homes, port = [tmp_path / f"node{rank}" for rank in range(2)], free_port()
    agents = [
        start(
            [*torchrun(1, "--nnodes", 2, "--node-rank", rank, port=port), tmp_path / "script.py"],
            hub.environment(home, **LFS),  # so that the downloads can be seen and slowed
        )
        for rank, home in enumerate(homes)
    ]
    for rank, (agent, home) in enumerate(zip(agents, homes, strict=True)):
        finish(agent)
        assert relative_error(torch.load(home / "logits.pt"), logits_of(plain_model(source))) < 1e-5
        assert {path.name for path in home.rglob("rank-*")} == {f"rank-0{rank}"}
    assert (
        len([r for r in hub.requests if r.on_cdn and r.method == "GET" and "rank-" in r.path]) == 2
    )

    # Two ranks that share an empty cache, from a subfolder through Xet, and then in an outage.
    hub.interfere, env = lambda request: None, hub.environment(tmp_path / "one-cache")
    repo.commit({f"tp2/{name}": data for name, data in repo.commits[commit].items()}, "v2")
    command = ["generate", f"{REPO}/tp2", "--revision", "v2", "--prompt", "w5 w6"]
    online = cli(*command, "--max-new-tokens", 4, env=env).stdout
    assert len([request for request in hub.requests if "xet-read-token" in request.path]) == 2
    tokens = plain_model(source).generate(torch.tensor([[5, 6]]), max_new_tokens=4)[0, 2:]
    assert online.split() == [f"w{token}" for token in tokens]
    hub.interfere = lambda request: 503
    hub.requests.clear()
    assert cli(*command, "--max-new-tokens", 4, env=env).stdout == online
    assert len(hub.requests) == 2  # the command and rank 0 each ask once where the branch is


def test_compressed_shards_go_there_and_back(hub, push, tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    save_tokenizer(source)
    push(shards := shardprep.split(source, 2, tmp_path / "shards", compress=True))
    env = hub.environment(tmp_path / "node", **LFS)
    cli("pull", REPO, tmp_path / "pulled", env=env)
    assert pushed(hub) == folder_bytes(shards) == folder_bytes(tmp_path / "pulled", "**/[!.]*")

    tokens = plain_model(source).generate(torch.tensor([[5, 6]]), max_new_tokens=4)[0, 2:]
    generate = ["generate", REPO, "--prompt", "w5 w6", "--max-new-tokens", 4]
    assert cli(*generate, env=env).stdout.split() == [f"w{token}" for token in tokens]
    (cached,) = tmp_path.glob("node/hub/*/snapshots/*/rank-01/*.safetensors")
    flip(cached, HEADER_BYTES)  # so the first piece is no frame at all
    mended = cli(*generate, env=env)
    assert mended.stdout.split() == [f"w{token}" for token in tokens]
    assert "fetched again" in mended.stderr


@pytest.mark.oldest
@pytest.mark.parametrize("transport", [{}, LFS], ids=["xet", "lfs"])
def test_uploads_only_what_the_manifest_lists(transport, hub, push, tiny_shards, tmp_path):
    original = tiny_shards("llama", 2, quantize="int8")
    shards = shutil.copytree(original, tmp_path / "shards")
    (shards / "notes.txt").write_text("private")
    (shards / "rank-00/extra.safetensors").write_text("private")
    assert push(shards, "--public", **transport).stdout.strip() == f"{hub.url}/{REPO}"
    assert (bool(hub.objects), bool(hub.xet.chunk_files())) == (bool(transport), not transport)
    assert pushed(hub) == folder_bytes(original) and not hub.repos[REPO].private
    assert "Quantization: int8" in card_parts(hub)[1]
    assert "already holds these shards" in push(shards).stderr


def test_damaged_shards_are_not_pushed(hub, push, tiny_shards, tmp_path):
    shards = shutil.copytree(tiny_shards("llama", 2), tmp_path / "shards")
    (shards / "rank-01/part-00000.safetensors").unlink()
    assert "rank-01/part-00000" in push(shards, status=1).stderr and not hub.repos


def test_other_content_needs_force_or_a_branch(hub, push, tiny, tiny_shards):
    hub.publish(REPO, tiny("llama"))
    assert "--force" in push(tiny_shards("llama", 2), status=1).stderr
    push(tiny_shards("llama", 3), "--branch", "tp3")
    assert pushed(hub) == folder_bytes(tiny("llama"))
    assert pushed(hub, "tp3") == folder_bytes(tiny_shards("llama", 3))
    assert "revision='tp3'" in card_parts(hub, "tp3")[2]
    push(tiny_shards("llama", 2), "--branch", "tp3", "--force")
    assert pushed(hub, "tp3") == folder_bytes(tiny_shards("llama", 2))
    whole = [folder_bytes(tiny_shards("llama", tp)).items() for tp in (2, 3)]
    for files in hub.repos[REPO].commits.values():
        assert "shardprep.json" not in files or any(one <= files.items() for one in whole)


@pytest.mark.parametrize("token", ["", None])
def test_write_access_is_checked_before_the_split(token, hub, tiny, tmp_path):
    hub.publish(REPO, tiny("opt"), writable=False)
    env = hub.environment(tmp_path / "home", **({} if token is None else {"token": token}))
    options = ["--model", tiny("llama"), "--tp", 2, "--output", tmp_path / "shards", "--push", REPO]
    assert "can't write to" in cli("split", *options, status=1, env=env).stderr
    assert not (tmp_path / "shards").exists()


@pytest.mark.parametrize(
    ("moment", "transport"), [("upload", LFS), ("first commit", {}), ("last commit", {})]
)
def test_a_killed_push_resumes(moment, transport, hub, push, tiny_shards, tmp_path):
    shards, reached = tiny_shards("llama", 2, max_part_size="300kB"), threading.Event()

    def hang(request):
        if moment == "upload":
            late = request.method == "PUT" and len(hub.objects) >= 2
        else:
            before = 1 if moment == "first commit" else 2
            late = "/commit/" in request.path and len(hub.repos[REPO].commits) == before
        if late:
            reached.set()
            hub.closing.wait(60)
            return 500
        return None

    hub.interfere = hang
    process = start(
        [*SHARDPREP, "push", shards, REPO], hub.environment(tmp_path / "home", **transport)
    )
    assert reached.wait(60)
    process.kill()
    finish(process, status=-9)
    unfinished = cli("verify", REPO, status=1, env=hub.environment(tmp_path / "home"))
    assert "has no shardprep.json" in unfinished.stderr

    stored, chunks, failures = set(hub.objects), hub.xet.chunk_files(), iter([500, 429])
    hub.interfere = lambda request: next(failures, None) if request.method != "GET" else None
    hub.requests.clear()
    push(shards, **transport)
    assert pushed(hub) == folder_bytes(shards) and hub.xet.chunk_files() == chunks
    assert not stored & {r.path.split("/")[-1] for r in hub.requests if r.method == "PUT"}
    cli("verify", REPO, env=hub.environment(tmp_path / "home"))


def test_names_stay_text_in_the_card(hub, push, tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "a`b\n---\n<img src=x>")
    (source / "README.md").write_text("---\nlicense: 'x: [y] # ``z'\n---\n")
    branch = "it's```"
    push(shardprep.split(source, 2, tmp_path / "shards"), "--branch", branch)
    metadata, body, snippet = card_parts(hub, branch)
    assert metadata == {"tags": ["deepspeed", "shardprep"]}
    assert "- Licence: ``` x: [y] # ``z ```\n" in body
    assert "- Source: `` a`b --- <img src=x> ``\n" in body and str(tmp_path) not in body
    assert branch in [n.value for n in ast.walk(ast.parse(snippet)) if isinstance(n, ast.Constant)]
    commands = re.search(r"(`{4,})sh\n(.*?)\1\n", body, re.DOTALL)[2].splitlines()
    vllm, sglang = engines_arguments(commands, tmp_path)
    assert vllm[2:4] == sglang[4:6] == [REPO, f"--revision={branch}"]

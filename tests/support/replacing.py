"""What must hold at every moment of a `--force`, judged from a folder's files by name."""

from support.processes import TESTS

RELEASED = TESTS / "released"
SOURCE = RELEASED / "source"  # a few kilobytes
MINE = {"notes.txt": b"mine", "rank-00/notes.txt": b"mine too"}


def at_top(files):
    """Those that a program other than shardprep might load."""
    return {
        name: data
        for name, data in files.items()
        if not (name.startswith(("shardprep.next/", "shardprep.journal")) or name.endswith(".tmp"))
    }


def assert_no_mix(files, old, new):
    """An engine starts from config.json. With that, it must find all of one split and no other."""
    top = at_top(files).items()
    assert MINE.items() <= top and (top <= old.items() or top <= new.items())
    if "config.json" in files:
        marks = {"shardprep.json", "model.safetensors.index.json"}
        assert any({*dict(top)} - marks == {*one} - marks for one in (old, new))

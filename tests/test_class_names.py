"""A class's name means one thing in the whole source, so a search for it finds that thing."""

import ast
from collections import defaultdict
from pathlib import Path

import shardprep


def test_no_two_classes_share_a_name():
    source, homes = Path(shardprep.__file__).parent, defaultdict(list)
    for path in source.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(source)))
    assert "Manifest" in homes
    assert not {name: paths for name, paths in homes.items() if len(paths) > 1}

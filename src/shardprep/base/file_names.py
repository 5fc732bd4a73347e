"""The names of files that several packages know."""

import re

MANIFEST = "shardprep.json"
JOURNAL = "shardprep.journal"
SUCCESSOR = "shardprep.next"  # a subfolder, where --force writes what will replace the shards
LEGAL_FILE = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY|USAGE_POLICY)[\w-]*(\.md|\.txt)?", re.I)

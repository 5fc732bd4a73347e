"""The names of files that several packages know."""

import re

MANIFEST = "shardprep.json"
JOURNAL = "shardprep.journal"
LEGAL_FILE = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY|USAGE_POLICY)[\w-]*(\.md|\.txt)?", re.I)

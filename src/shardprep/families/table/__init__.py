"""Every supported `model_type`. docs/adding-a-family.md explains a row."""

from shardprep.families.table.hybrid import HYBRID
from shardprep.families.table.text import TEXT

FAMILIES = TEXT | HYBRID

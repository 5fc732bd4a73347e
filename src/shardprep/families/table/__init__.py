"""Every supported `model_type`. CONTRIBUTING.md explains a row."""

from shardprep.families.configs.config import LOADS_AS
from shardprep.families.table.dense import DENSE
from shardprep.families.table.hybrid import HYBRID
from shardprep.families.table.latent import LATENT
from shardprep.families.table.mixtures import MIXTURES
from shardprep.families.table.older import OLDER

FAMILIES = DENSE | MIXTURES | LATENT | OLDER | HYBRID
FAMILIES |= {name: FAMILIES[built_in] for name, built_in in LOADS_AS.items()}

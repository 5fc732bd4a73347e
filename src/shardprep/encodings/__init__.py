"""How a logical weight is stored."""

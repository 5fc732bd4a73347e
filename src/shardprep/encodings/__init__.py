"""How a logical weight is stored. docs/architecture.md says how to add an encoding."""

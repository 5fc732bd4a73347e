"""The processes of a launch: their devices, their groups, and how they talk."""

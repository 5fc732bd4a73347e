"""A module for each command, holding the public function of its name, and what they print."""

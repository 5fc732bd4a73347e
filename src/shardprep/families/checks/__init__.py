"""Config checks that need to know how blocks read a config. Other checks are in configs/."""

"""Where a process's bytes come from, and their copy to the device. It needs only torch."""

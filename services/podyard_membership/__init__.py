"""The membership service: who is alive, and when a generation ends and the next starts."""

"""Decides which sample comes when, in integers only. It is part of the state format, so a change needs new rules."""

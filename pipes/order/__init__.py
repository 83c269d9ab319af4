"""Which sample comes when, in integers only. All of it belongs to the state format, so a change needs new rules."""

"""Which sample comes when, and with which random draws. Pure: no processes."""

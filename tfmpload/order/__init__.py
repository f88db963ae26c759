"""Which sample comes when. Nothing here loads anything."""

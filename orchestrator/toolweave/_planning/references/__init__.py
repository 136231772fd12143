"""References such as `{{call:1.items[0].id}}`, with which a call uses another call's value."""

"""Who runs where: launchers, pools of worker processes, and the roles that live in them."""

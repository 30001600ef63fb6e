"""How each token of a reply is to be drawn: settings, penalties, and what a grammar allows."""

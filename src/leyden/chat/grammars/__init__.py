"""From tools and schemas to the grammars that hold a reply to them."""

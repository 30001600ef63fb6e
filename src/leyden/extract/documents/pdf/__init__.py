"""PDF, which holds only marks on pages. Lines, tables, columns and paragraphs are worked out from where they lie."""

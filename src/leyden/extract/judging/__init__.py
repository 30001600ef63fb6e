"""A model's verdicts on facts, and the figures that follow from them."""

"""What the lab stores, and the folder that holds it."""

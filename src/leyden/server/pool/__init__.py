"""Many models behind one address, of which those that are in use are loaded."""

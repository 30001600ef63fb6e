"""Who holds which state. This package sees token ids and block numbers, never a tensor."""

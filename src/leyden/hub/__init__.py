"""Models by name: pins, downloads from the Hugging Face hub, and receipts for what has been verified."""

"""Files of requests, in the forms that people have them."""

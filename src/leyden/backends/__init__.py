"""The ops that models are written in, and the back ends that compute them."""

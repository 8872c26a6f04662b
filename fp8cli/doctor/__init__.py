"""`fp8 doctor`: this machine, its packages, and what is known to go wrong with them."""
